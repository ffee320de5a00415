// A HIP runtime with no GPU. AMD's header declares every function here, so a wrong signature does not compile.
#include <hip/hip_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

namespace {
enum Kind { MODULE, DEVICE, OPENED, HOST, REGISTERED };
std::map<void*, Kind> held;
hipError_t last_error = hipSuccess;
const auto FUNCTION = reinterpret_cast<hipFunction_t>(0xf00d00000001);

hipError_t require(bool right) { return right ? hipSuccess : last_error = hipErrorInvalidValue; }

hipError_t hold(void** address, size_t bytes, Kind kind) {
  if (bytes >> 32) return last_error = hipErrorOutOfMemory;
  *address = memset(malloc(bytes), 0xee, bytes);
  held[*address] = kind;
  return hipSuccess;
}

hipError_t drop(void* address, Kind kind) {
  return require(held.count(address) && held[address] == kind && held.erase(address));
}
}  // namespace

extern "C" {
int fake_cooperative = 1;
unsigned long long fake_launch[9];  // the grid, the block, the shared bytes, the stream, and the argument
int fake_held() { return held.size(); }
}

hipError_t hipGetLastError() {
  const hipError_t error = last_error;
  last_error = hipSuccess;
  return error;
}

const char* hipGetErrorName(hipError_t error) {
  return error == hipErrorOutOfMemory ? "hipErrorOutOfMemory" : "hipErrorInvalidValue";
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int device) {
  *value = which == hipDeviceAttributeMaxSharedMemoryPerBlock ? 65536
           : which == hipDeviceAttributeCooperativeLaunch     ? fake_cooperative
                                                              : -1;
  return require(*value >= 0 && device == 1);
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return memcmp(image, "\177ELF\0!", 6) ? require(false) : hold(reinterpret_cast<void**>(module), 1, MODULE);
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  *function = FUNCTION;
  return require(held.count(module) && name == std::string("entry"));
}

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned width,
                                            unsigned height, unsigned depth, unsigned shared_bytes, hipStream_t stream,
                                            void** arguments) {
  const unsigned long long launch[] = {
      x, y, z, width, height, depth, shared_bytes, uintptr_t(stream), *static_cast<uint64_t*>(arguments[0])};
  memcpy(fake_launch, launch, sizeof launch);
  return require(function == FUNCTION);
}

hipError_t hipExtMallocWithFlags(void** address, size_t bytes, unsigned flags) {
  return flags == hipDeviceMallocUncached ? hold(address, bytes, DEVICE) : require(false);
}

hipError_t hipHostMalloc(void** address, size_t bytes, unsigned flags) {
  const unsigned wanted = hipHostMallocCoherent | hipHostMallocMapped | hipHostMallocPortable;
  return flags == wanted ? hold(address, bytes, HOST) : require(false);
}

// The address is in a handle's last bytes, and another process finds it one further on.
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* address) {
  memcpy(handle->reserved + HIP_IPC_HANDLE_SIZE - sizeof address, &address, sizeof address);
  return require(held.count(address));
}

hipError_t hipIpcOpenMemHandle(void** address, hipIpcMemHandle_t handle, unsigned flags) {
  char* exported;
  memcpy(&exported, handle.reserved + HIP_IPC_HANDLE_SIZE - sizeof exported, sizeof exported);
  if (!held.count(exported) || flags != hipIpcMemLazyEnablePeerAccess) return require(false);
  held[*address = exported + 1] = OPENED;
  return hipSuccess;
}

hipError_t hipHostRegister(void* address, size_t bytes, unsigned flags) {
  held[address] = REGISTERED;
  return require(bytes > 0 && flags == (hipHostRegisterMapped | hipHostRegisterPortable));
}

hipError_t hipHostGetDevicePointer(void** seen, void* address, unsigned flags) {
  *seen = static_cast<char*>(address) + (1ull << 40);
  return require(held.count(address) && flags == 0);
}

hipError_t hipModuleUnload(hipModule_t module) { return drop(module, MODULE); }
hipError_t hipFree(void* address) { return drop(address, DEVICE); }
hipError_t hipIpcCloseMemHandle(void* address) { return drop(address, OPENED); }
hipError_t hipHostFree(void* address) { return drop(address, HOST); }
hipError_t hipHostUnregister(void* address) { return drop(address, REGISTERED); }
