# Not run on a cluster: this file is only checked against Kubernetes' schemas. It serves one model on one GPU.
#
#   kubectl create secret generic monolane --from-literal=api-key="$KEY"
#   kubectl apply --filename deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: monolane
spec:
  # A Service spreads a conversation's turns over its pods, which wastes their caches. For more, see docs/replicas.md.
  replicas: 1
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 } # a rollout needs one spare GPU
  progressDeadlineSeconds: 3600 # for the download of the weights
  selector:
    matchLabels: { app: monolane }
  template:
    metadata:
      labels: { app: monolane }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      terminationGracePeriodSeconds: 150 # the preStop wait, the shutdown timeout, and time to exit
      automountServiceAccountToken: false
      enableServiceLinks: false # or the Service below would add variables named MONOLANE_*
      securityContext: { runAsNonRoot: true, fsGroup: 1000, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: monolane
          image: registry.example.com/monolane:0.1.0 # built from deploy/Dockerfile
          args: [Qwen/Qwen3-8B, --shutdown-timeout, "120", --log-format, json, --open-metrics]
          env:
            - name: MONOLANE_API_KEY
              valueFrom:
                secretKeyRef: { name: monolane, key: api-key }
          ports:
            - { name: http, containerPort: 8000 }
          # /live answers while the model loads, so a long load needs no long probe.
          livenessProbe:
            httpGet: { path: /live, port: http }
            initialDelaySeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: { seconds: 5 } # until the Service has stopped sending requests here
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { nvidia.com/gpu: 1, memory: 32Gi }
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: cache
          emptyDir: {} # a persistent volume would save each new pod the download
        - name: shared-memory # NCCL needs more than the default 64 MB, with --tensor-parallel-size
          emptyDir: { medium: Memory, sizeLimit: 2Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: monolane
spec:
  selector: { app: monolane }
  ports:
    - { name: http, port: 8000, targetPort: http }
