// The calls of CUDA's driver and runtime that CuPy makes, and the `simulator_` calls for Python.
#include <cuda_runtime_api.h>

#include <chrono>
#include <mutex>

#include "decoder.h"
#include "scheduler.h"
#include "streams.h"

namespace {

constexpr int MAX_DEVICES = 8;
constexpr u32 DEFAULT_SHARED_BYTES = 48 * 1024;
// Freed arrays that queued work may still use. Beyond this, that work is done early.
constexpr u64 MAX_RETIRED_BYTES = 256 << 20;

// As `Device` in __init__.py.
struct Device {
  s64 count, architecture, processors, threads_per_processor, shared_bytes, memory_bytes;
};

// As `Event` in counters.py.
struct Event {
  char kind[16], name[96];
  u64 stream, size, address, is_pinned, blocks, threads, shared_bytes;
  Counters counters;
};

struct CudaEvent {
  Position position;
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

std::mutex mutex;
using Lock = std::lock_guard<std::mutex>;

Device model;
thread_local int current_device = 0;
u64 used_bytes[MAX_DEVICES];
u64 first_counted;  // lower addresses were allocated before the model was set
Stream default_streams[MAX_DEVICES];
Queues queues;
std::deque<std::pair<u64, Region*>> retired;
u64 retired_bytes = 0;
int n_recorders = 0;
std::deque<Event> events;
std::string message;

// Python's: PTX to a module, and a module and a name to a kernel.
void* (*load_module)(const char* ptx_or_path, bool is_path);
Kernel* (*find_kernel)(void* module, const char* name);

// The handles 0, 1 and 2 are those of the default streams.
Stream& stream_of(cudaStream_t handle) {
  return (u64)handle <= 2 ? default_streams[current_device] : *(Stream*)handle;
}

Event* record(const char* kind, cudaStream_t stream, u64 size = 0, const char* name = "") {
  if (n_recorders == 0) return nullptr;
  Event& event = events.emplace_back(Event{.stream = (u64)stream, .size = size});
  snprintf(event.kind, sizeof event.kind, "%s", kind);
  snprintf(event.name, sizeof event.name, "%s", name);
  return &event;
}

void release_retired() {
  u64 oldest = queues.oldest_number();
  for (; !retired.empty() && retired.front().second->freed_at <= oldest; retired.pop_front()) {
    retired_bytes -= retired.front().second->size;
    address_space.release(retired.front().first);
  }
}

// As on hardware, a fault is the result of the next call that waits.
cudaError_t after_wait(bool waited, cudaStream_t stream) {
  if (waited) record("wait", stream);
  release_retired();
  return std::exchange(faults.has_unreported, false) ? cudaErrorLaunchFailure : cudaSuccess;
}

const char* describe_faults() {
  message.clear();
  for (auto& [fault, detail] : faults.details) message += fault + " (" + detail + ")\n";
  return message.c_str();
}

// One side of a copy: device memory, pinned memory, or pageable memory, which has no region.
struct Span {
  Region* region;
  u8* data;  // null after a fault
  u8* is_written = nullptr;

  Span(const void* pointer, u64 size) {
    u64 offset;
    region = address_space.find((u64)pointer, offset);
    if (!region && (u64)pointer < start_of(SHARED)) {
      data = (u8*)pointer;
    } else if (region && region->freed_at == Region::NEVER && region->holds(offset, size)) {
      data = region->data + offset;
      if (region->device != Region::HOST) is_written = &region->is_written[offset];
    } else {
      data = nullptr;
      faults.add("the host: copy out of bounds", std::to_string(size) + " bytes");
    }
  }

  bool is_on_device() const { return is_written; }

  void fill(const u8* from, const u8* was_written, u64 size) const {
    memmove(data, from, size);
    if (is_written && was_written) memmove(is_written, was_written, size);
    if (is_written && !was_written) memset(is_written, true, size);
  }
};

// What blocks the host follows "API synchronization behavior" in the runtime's manual.
cudaError_t copy(void* target, const void* source, u64 size, cudaStream_t handle, bool is_async) {
  Lock lock(mutex);
  if (size == 0) return cudaSuccess;
  Span to(target, size), from(source, size);
  if (!to.data || !from.data) return after_wait(false, handle);
  auto kind = !to.is_on_device() ? "download" : from.is_on_device() ? "copy" : "upload";
  if (Event* event = record(kind, handle, size)) {
    event->is_pinned = to.region && from.region && to.is_on_device() != from.is_on_device();
  }
  Stream& stream = stream_of(handle);
  if (!from.region && to.is_on_device()) {  // staged at once, but it arrives later
    bool waited = !is_async && queues.finish(stream);
    std::vector<u8> staged(from.data, from.data + size);
    queues.add(stream, [=, staged = std::move(staged)] { to.fill(staged.data(), nullptr, size); });
    return after_wait(waited, handle);
  }
  queues.add(stream, [=] { to.fill(from.data, from.is_written, size); });
  bool is_within_device = to.is_on_device() && from.is_on_device();
  if (is_within_device || (is_async && to.region && from.region)) return cudaSuccess;
  return after_wait(queues.finish(stream), handle);
}

}  // namespace

extern "C" {

// For Python

void simulator_start(decltype(load_module) load, decltype(find_kernel) find) {
  load_module = load;
  find_kernel = find;
  for (int i = 0; i < MAX_DEVICES; i++) default_streams[i].device = i;
}

void simulator_set_device(const Device* device) {
  Lock lock(mutex);
  model = *device;
  std::ranges::fill(used_bytes, 0);
  first_counted = address_space.allocate(0, 0);
}

// Null if an opcode is unknown, which is then a fault.
Kernel* simulator_read_kernel(const char* text) {
  Lock lock(mutex);
  std::istringstream listing(text);
  try {
    Kernel* kernel = read_kernel(listing).release();
    kernel->max_dynamic_shared_bytes = DEFAULT_SHARED_BYTES - kernel->static_shared_bytes;
    return kernel;
  } catch (const std::invalid_argument& opcode) {
    faults.add(std::string("the simulator lacks the instruction ") + opcode.what(), "decoder.h");
    return nullptr;
  }
}

// Finishes all work, and returns the faults since the last call.
const char* simulator_take_faults() {
  Lock lock(mutex);
  queues.finish_device(-1);
  release_retired();
  const char* text = describe_faults();
  faults = {};
  return text;
}

// Both finish all work, and return the number of events in the log.
u64 simulator_start_recording() {
  Lock lock(mutex);
  queues.finish_device(-1);
  if (n_recorders++ == 0) events.clear();
  return events.size();
}

u64 simulator_stop_recording() {
  Lock lock(mutex);
  queues.finish_device(-1);
  n_recorders--;
  return events.size();
}

void simulator_get_event(u64 index, Event* event) { *event = events[index]; }

u64 simulator_used_bytes() { return used_bytes[current_device]; }

// The host's address of device memory that Python reads and writes in a library's stead, once the
// stream has come to it.
u8* simulator_open(void* pointer, u64 size, cudaStream_t stream, const char* library_call) {
  Lock lock(mutex);
  queues.finish(stream_of(stream));
  if (*library_call) record("library", stream, size, library_call);
  Span span(pointer, size);
  if (span.is_written) memset(span.is_written, true, size);
  return span.data;
}

// Modules and kernels. The numbers are those of cuda.h.

constexpr int INVALID_VALUE = 1, INVALID_PTX = 218;

int cuModuleLoad(void** module, const char* path) {
  return (*module = load_module(path, true)) ? 0 : INVALID_PTX;
}

int cuModuleLoadData(void** module, const char* ptx) {
  return (*module = load_module(ptx, false)) ? 0 : INVALID_PTX;
}

int cuModuleUnload(void*) { return 0; }

int cuModuleGetFunction(Kernel** kernel, void* module, const char* name) {
  return (*kernel = find_kernel(module, name)) ? 0 : INVALID_PTX;
}

int cuFuncGetAttribute(int* value, int attribute, Kernel* kernel) {
  *value = attribute == 0   ? kernel->max_threads
           : attribute == 1 ? kernel->static_shared_bytes
           : attribute == 8 ? kernel->max_dynamic_shared_bytes
                            : 0;
  return 0;
}

int cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
  if (attribute != 8) return 0;
  if (value < 0 || value + kernel->static_shared_bytes > model.shared_bytes) return INVALID_VALUE;
  kernel->max_dynamic_shared_bytes = value;
  return 0;
}

int cuLaunchKernel(Kernel* kernel, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y,
                   u32 block_z, u32 shared_bytes, cudaStream_t stream, void** parameters, void**) {
  Lock lock(mutex);
  u64 n_blocks = u64(grid_x) * grid_y * grid_z, n_threads = u64(block_x) * block_y * block_z;
  if (n_blocks == 0 || grid_x > INT_MAX || grid_y > 65535 || grid_z > 65535 || n_threads == 0 ||
      n_threads > kernel->max_threads || shared_bytes > kernel->max_dynamic_shared_bytes ||
      stream_of(stream).device != current_device) {
    return INVALID_VALUE;
  }
  std::vector<u8> arguments = kernel->constant_memory;
  for (auto [offset, size] : kernel->parameters) memcpy(&arguments[offset], *parameters++, size);
  Event* event = record(kernel->is_own ? "kernel" : "cupy", stream, 0, kernel->name.c_str());
  if (event) event->blocks = n_blocks, event->threads = n_threads, event->shared_bytes = shared_bytes;
  int device = current_device;
  u64 number = queues.next_number;
  queues.add(stream_of(stream), [=] {
    Launch launch{*kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes,
                  arguments, device, number, event != nullptr};
    run_launch(launch);
    if (event) event->counters = launch.counters;
  });
  return 0;
}

// Errors

int cuGetErrorName(int error, const char** name) {
  *name = error == INVALID_PTX ? "CUDA_ERROR_INVALID_PTX" : "CUDA_ERROR_INVALID_VALUE";
  return 0;
}

int cuGetErrorString(int, const char** text) {
  *text = cudaGetErrorString(cudaErrorLaunchFailure);
  return 0;
}

const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "cudaErrorMemoryAllocation"
         : error == cudaErrorLaunchFailure  ? "cudaErrorLaunchFailure"
         : error == cudaErrorInvalidDevice  ? "cudaErrorInvalidDevice"
                                            : "cudaErrorUnknown";
}

const char* cudaGetErrorString(cudaError_t) {
  Lock lock(mutex);
  return faults.details.empty() ? "refused by the simulator" : describe_faults();
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

// Devices

int cuCtxGetCurrent(u64* context) { return *context = 1 + current_device, 0; }
int cuCtxGetDevice(int* device) { return *device = current_device, 0; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = false, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) { return *count = MAX_DEVICES, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= std::min<s64>(model.count, MAX_DEVICES)) return cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const std::map<int, int> values = {
      {cudaDevAttrComputeCapabilityMajor, model.architecture / 10},
      {cudaDevAttrComputeCapabilityMinor, model.architecture % 10},
      {cudaDevAttrMultiProcessorCount, model.processors},
      {cudaDevAttrMaxThreadsPerMultiProcessor, model.threads_per_processor},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, model.shared_bytes},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, model.shared_bytes},
      {cudaDevAttrMaxSharedMemoryPerBlock, DEFAULT_SHARED_BYTES},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrWarpSize, WARP},
  };
  *value = values.contains(attribute) ? values.at(attribute) : 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  strcpy(properties->name, "Simulated GPU");
  properties->totalGlobalMem = model.memory_bytes;
  properties->warpSize = WARP;
  return cudaSuccess;
}

// Memory

cudaError_t cudaMalloc(void** pointer, size_t size) {
  Lock lock(mutex);
  if (used_bytes[current_device] + size > model.memory_bytes) return cudaErrorMemoryAllocation;
  used_bytes[current_device] += size;
  *pointer = (void*)address_space.allocate(size, current_device);
  if (Event* event = record("allocate", nullptr, size)) event->address = (u64)*pointer;
  return cudaSuccess;
}

// Like CuPy's pool, and unlike the real call, this does not wait for the device.
cudaError_t cudaFree(void* pointer) {
  Lock lock(mutex);
  if (!pointer) return cudaSuccess;
  u64 offset;
  Region* region = address_space.find((u64)pointer, offset);
  if (!region || offset || region->freed_at != Region::NEVER) return cudaErrorInvalidValue;
  if ((u64)pointer >= first_counted) used_bytes[region->device] -= region->size;
  if (Event* event = record("free", nullptr, region->size)) event->address = (u64)pointer;
  region->freed_at = queues.next_number;
  retired.emplace_back((u64)pointer, region);
  retired_bytes += region->size;
  if (retired_bytes > MAX_RETIRED_BYTES) queues.finish_device(-1);
  release_retired();
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = model.memory_bytes;
  *free = std::max<s64>(model.memory_bytes - used_bytes[current_device], 0);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  Lock lock(mutex);
  record("pin", nullptr, size);
  *pointer = (void*)address_space.allocate_pinned(size);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  Lock lock(mutex);
  record("pin", nullptr, size);
  address_space.pin((u64)pointer, size);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  Lock lock(mutex);
  queues.finish_device(-1);
  address_space.release((u64)pointer);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) { return cudaFreeHost(pointer); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Lock lock(mutex);
  *attributes = {};
  u64 offset;
  if (Region* region = address_space.find((u64)pointer, offset)) {
    bool is_pinned = region->device == Region::HOST;
    attributes->type = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = is_pinned ? current_device : region->device;
    attributes->devicePointer = (void*)pointer;
    attributes->hostPointer = is_pinned ? (void*)pointer : nullptr;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  return copy(to, from, size, nullptr, false);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return copy(to, from, size, stream, true);
}

cudaError_t cudaMemcpyPeer(void* to, int, const void* from, int, size_t size) {
  return copy(to, from, size, nullptr, false);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return copy(to, from, size, stream, true);
}

cudaError_t cudaMemsetAsync(void* pointer, int byte, size_t size, cudaStream_t stream) {
  Lock lock(mutex);
  Span span(pointer, size);
  if (!span.data) return after_wait(false, stream);
  record("memset", stream, size);
  queues.add(stream_of(stream), [=] {
    memset(span.data, byte, size);
    if (span.is_written) memset(span.is_written, true, size);
  });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* pointer, int byte, size_t size) {
  return cudaMemsetAsync(pointer, byte, size, nullptr);
}

// Streams and events

cudaError_t cudaDeviceSynchronize() {
  Lock lock(mutex);
  return after_wait(queues.finish_device(current_device), nullptr);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock(mutex);
  return after_wait(queues.finish(stream_of(stream)), stream);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  auto kind = flags & cudaStreamNonBlocking ? Stream::NON_BLOCKING : Stream::BLOCKING;
  *stream = (cudaStream_t) new Stream{kind, current_device};
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

// It is kept, since its work goes on and events may refer to it.
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  *flags = stream_of(stream).kind == Stream::NON_BLOCKING ? cudaStreamNonBlocking : 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Lock lock(mutex);
  return stream_of(stream).queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Lock lock(mutex);
  queues.add(stream_of(stream), [] {}, ((CudaEvent*)event)->position);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = (cudaEvent_t) new CudaEvent;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete (CudaEvent*)event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock(mutex);
  auto time = std::make_shared<std::chrono::steady_clock::time_point>();
  queues.add(stream_of(stream), [=] { *time = std::chrono::steady_clock::now(); });
  *(CudaEvent*)event = {queues.end_of(stream_of(stream)), time};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock(mutex);
  return queues.is_done(((CudaEvent*)event)->position) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock(mutex);
  return after_wait(queues.finish(((CudaEvent*)event)->position), nullptr);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (cudaEventQuery(start) || cudaEventQuery(end)) return cudaErrorNotReady;
  auto elapsed = *((CudaEvent*)end)->time - *((CudaEvent*)start)->time;
  *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count();
  return cudaSuccess;
}

}  // extern "C"
