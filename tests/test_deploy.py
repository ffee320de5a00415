"""The files in deploy/. They are linted and compared with the program, but nothing here builds or applies them."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import kubernetes_validate
import pytest
import yaml
from typer.testing import CliRunner

from monolane.cli import app

ROOT = Path(__file__).parents[1]
DOCKERFILE = ROOT / "deploy" / "Dockerfile"
DEPLOYMENT, SERVICE = yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())


def test_the_dockerfile_passes_hadolint():
    hadolint = Path(sys.executable).with_name("hadolint")
    result = subprocess.run([hadolint, "--failure-threshold", "style", DOCKERFILE], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_the_dockerfile_copies_files_and_installs_extras_that_exist():
    text = DOCKERFILE.read_text()
    sources = {source for line in re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE) for source in line.split()}
    admitted = re.findall(r"^!(.*)", DOCKERFILE.with_suffix(".dockerignore").read_text(), re.MULTILINE)
    assert sources == {name for name in admitted if (ROOT / name).exists()}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r"/source\[(.*?)\]", text)[1].split(",")) <= extras.keys()


@pytest.mark.parametrize("resource", [DEPLOYMENT, SERVICE], ids=lambda resource: resource["kind"])
def test_the_manifest_fits_kubernetes_schemas(resource):
    kubernetes_validate.validate(resource, "1.35", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**resource, "spec": {**resource["spec"], "misspelt": 1}}, "1.35", strict=True)


def test_the_pods_command_starts_a_server_that_fits_the_pod(monkeypatch):
    monkeypatch.setattr("monolane.server.load_and_serve", load_and_serve := Mock())
    pod = DEPLOYMENT["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    _, *entry_point = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE.read_text(), re.MULTILINE)[1])
    environment = {variable["name"]: "secret" for variable in container["env"]}
    assert CliRunner().invoke(app, [*entry_point, *container["args"]], env=environment).exit_code == 0
    _, options = load_and_serve.call_args.args
    assert (options.host, options.port, options.api_key) == (
        "0.0.0.0",
        container["ports"][0]["containerPort"],
        "secret",
    )
    pre_stop_s = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pre_stop_s + options.shutdown_timeout_s < pod["terminationGracePeriodSeconds"]
