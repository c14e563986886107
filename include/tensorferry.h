// The interface between tensorferry and a device plug-in. SPDX-License-Identifier: MIT OR Apache-2.0
// Generated from crates/abi by `make header`; do not edit.
//
// For every function of the table:
// - It may be called from any thread, and from several at once.
// - It need not validate: tensorferry passes only devices that exist and handles that are live.
// - It is never called in a child that was forked after the driver had started.
// - Each side frees what it made. No exception or panic leaves a function.

// So that the entry is exported even from a library that is built with -fvisibility=hidden.
#pragma GCC visibility push(default)

#ifndef TENSORFERRY_H
#define TENSORFERRY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A plug-in of another major version is refused.
#define TF_ABI_MAJOR 1

// Rises when the table grows. Either side may be the newer.
#define TF_ABI_MINOR 0

// The length of a loan's handle.
#define TF_LOAN_BYTES 128

// `TF_OK`, `TF_FAILED` or `TF_OUT_OF_MEMORY`.
typedef int32_t TfStatus;

// Where a function that fails leaves its reason.
typedef struct TfError {
  // UTF-8, ended by a zero byte.
  char text[512];
} TfError;

// What there is to know about one device. It comes zeroed.
typedef struct TfProperties {
  // The caller's `sizeof(TfProperties)`. Write nothing beyond it.
  size_t size;
  // For people. UTF-8, ended by a zero byte.
  char name[256];
  // The same in every process that sees this device, and different for each device.
  uint8_t uuid[16];
  // In bytes.
  uint64_t total_memory;
  // The compute capability, if there is such a thing.
  uint32_t major;
  // Its second half.
  uint32_t minor;
  // The number of compute units, if there is such a thing.
  uint32_t multi_processor_count;
  // Not zero if the host's processor emulates the device.
  uint32_t is_software;
  // Segments are multiples of this many bytes. Zero allows any multiple of the host's page.
  size_t segment_granularity;
} TfProperties;

// A place in a device's memory, or in the host's. Adding a number of bytes moves within an
// allocation. Never zero.
typedef size_t TfAddress;

// A stream, by the handle that the vendor's own runtime uses. Zero is a device's default stream.
typedef size_t TfStream;

// Where a copy reads and writes.
typedef int32_t TfDirection;

// One run of bytes to copy. The two ranges do not overlap, and `len` is not zero.
typedef struct TfTransfer {
  // The first byte to write.
  TfAddress to;
  // The first byte to read.
  TfAddress from;
  // The number of bytes.
  size_t len;
  // Which of the two is on the device.
  TfDirection direction;
} TfTransfer;

// Repeats a transfer at even steps. Neither pitch is less than the transfer's `len`.
typedef struct TfRows {
  // The number of rows.
  size_t count;
  // Bytes from one written row to the next.
  size_t to_pitch;
  // Bytes from one read row to the next.
  size_t from_pitch;
} TfRows;

// Work for the host. `failure` is null, or says why the stream's earlier work did not finish.
typedef void (*TfCallback)(void *data, const char *failure);

// An event.
typedef size_t TfEvent;

// What another process needs to reach memory that tensorferry did not allocate.
typedef struct TfLoan {
  // Names a whole allocation, and no later one at the same address. It comes zeroed.
  uint8_t handle[TF_LOAN_BYTES];
  // Bytes from the allocation's start to the memory that was lent.
  size_t offset;
} TfLoan;

// A kind of device. Zero it, fill in what is required, and add each optional group whole.
typedef struct TfPlugin {
  // `sizeof(TfPlugin)`.
  size_t size;
  // `TF_ABI_MAJOR`.
  uint32_t abi_major;
  // `TF_ABI_MINOR`.
  uint32_t abi_minor;
  // The device type, as in "name:0": a lower-case letter, then up to 30 of those, digits or _.
  const char *name;
  // The device type's name in torch, or null.
  const char *torch_name;
  // The `DLDeviceType`. Zero stands for the extension type, 12.
  uint32_t dlpack_device_type;
  // Passed to every function.
  void *state;
  // Required. Fails, saying why, if the backend cannot be used. It creates no context, and a
  // child that is forked afterwards can still use the devices.
  TfStatus (*device_count)(void *state, uint32_t *count, struct TfError *error);
  // Required. Describes a device.
  TfStatus (*properties)(void *state,
                         uint32_t device,
                         struct TfProperties *properties,
                         struct TfError *error);
  // Required. Allocates `len` bytes, not zero, aligned to at least 64.
  TfStatus (*allocate)(void *state,
                       uint32_t device,
                       size_t len,
                       TfAddress *address,
                       struct TfError *error);
  // Required. Frees an allocation that no stream uses any more.
  void (*free)(void *state, uint32_t device, TfAddress address, size_t len);
  // Required. Copies after the stream's earlier work; with no streams, before it returns.
  TfStatus (*copy)(void *state,
                   uint32_t device,
                   TfStream stream,
                   const struct TfTransfer *transfer,
                   struct TfError *error);
  // Optional. Makes a device the calling thread's current one in the vendor's own runtime.
  TfStatus (*set_device)(void *state, uint32_t device, struct TfError *error);
  // Optional. The calling thread's current device in the vendor's own runtime, or -1 if it has
  // none. It does not start the driver.
  int32_t (*current_device)(void *state);
  // Pointer look-up. The device that has this byte, or -1. It does not start the driver.
  int32_t (*device_of)(void *state, TfAddress address);
  // Row copies. Like `copy`, for several rows at once.
  TfStatus (*copy_rows)(void *state,
                        uint32_t device,
                        TfStream stream,
                        const struct TfTransfer *transfer,
                        const struct TfRows *rows,
                        struct TfError *error);
  // Peer access. Like `copy`, reading from the device `source`. With this function,
  // `wait_event` must also take the events of the backend's other devices.
  TfStatus (*copy_peer)(void *state,
                        uint32_t device,
                        TfStream stream,
                        uint32_t source,
                        const struct TfTransfer *transfer,
                        struct TfError *error);
  // Streams. Makes a stream, whose handle is not zero.
  TfStatus (*create_stream)(void *state, uint32_t device, TfStream *stream, struct TfError *error);
  // Streams. Does not block: the stream's pending work still runs.
  void (*destroy_stream)(void *state, uint32_t device, TfStream stream);
  // Streams. Whether all of a stream's work has finished. Does not block.
  TfStatus (*query_stream)(void *state,
                           uint32_t device,
                           TfStream stream,
                           bool *done,
                           struct TfError *error);
  // Streams. Blocks until the work that a stream has now is finished.
  TfStatus (*synchronize_stream)(void *state,
                                 uint32_t device,
                                 TfStream stream,
                                 struct TfError *error);
  // Streams. The same for every stream of this process on the device, whoever made it.
  TfStatus (*synchronize)(void *state, uint32_t device, struct TfError *error);
  // Streams. Calls `callback(data, ...)` on any thread, after the stream's earlier work and
  // before its later work: exactly once, even if the device fails, unless this call fails.
  // The callback does not call this plug-in.
  TfStatus (*launch_callback)(void *state,
                              uint32_t device,
                              TfStream stream,
                              TfCallback callback,
                              void *data,
                              struct TfError *error);
  // Streams. Makes an event. It is recorded before it is waited for or asked about.
  TfStatus (*create_event)(void *state,
                           uint32_t device,
                           bool timing,
                           TfEvent *event,
                           struct TfError *error);
  // Streams. Does not block: waits that are pending stay in force.
  void (*destroy_event)(void *state, uint32_t device, TfEvent event);
  // Streams. Makes an event stand for the work that a stream of its device has now.
  TfStatus (*record_event)(void *state,
                           uint32_t device,
                           TfStream stream,
                           TfEvent event,
                           struct TfError *error);
  // Streams. Holds a stream's later work back until the work that the event stands for now is
  // finished. Does not block.
  TfStatus (*wait_event)(void *state,
                         uint32_t device,
                         TfStream stream,
                         TfEvent event,
                         struct TfError *error);
  // Streams. Whether an event's work has finished. Does not block.
  TfStatus (*query_event)(void *state,
                          uint32_t device,
                          TfEvent event,
                          bool *done,
                          struct TfError *error);
  // Streams. Blocks until an event's work has finished.
  TfStatus (*synchronize_event)(void *state, uint32_t device, TfEvent event, struct TfError *error);
  // Timing. The milliseconds between two finished events that were made for timing.
  TfStatus (*elapsed_time)(void *state,
                           uint32_t device,
                           TfEvent start,
                           TfEvent end,
                           double *milliseconds,
                           struct TfError *error);
  // Sharing. Makes a segment: memory that lives while its descriptor or a mapping of it does,
  // in any process. The descriptor is close-on-exec, and becomes the caller's.
  TfStatus (*create_segment)(void *state,
                             uint32_t device,
                             size_t len,
                             int *descriptor,
                             struct TfError *error);
  // Sharing. Maps a whole segment, aligned to at least 256. The descriptor stays the caller's,
  // who may close it at once.
  TfStatus (*map_segment)(void *state,
                          uint32_t device,
                          int descriptor,
                          size_t len,
                          TfAddress *address,
                          struct TfError *error);
  // Sharing. Unmaps a segment that no stream uses any more.
  void (*unmap_segment)(void *state, uint32_t device, TfAddress address, size_t len);
  // Lending. Exports memory that anyone in this process allocated, or says why it cannot be.
  TfStatus (*lend)(void *state,
                   uint32_t device,
                   TfAddress address,
                   size_t len,
                   struct TfLoan *loan,
                   struct TfError *error);
  // Lending. Maps the allocation that another process lent, and gives its start. It may be
  // borrowed again before it is given back.
  TfStatus (*borrow)(void *state,
                     uint32_t device,
                     const uint8_t *handle,
                     TfAddress *address,
                     struct TfError *error);
  // Lending. Undoes one `borrow`.
  void (*give_back)(void *state, uint32_t device, TfAddress address);
  // Pinning. Prepares whole pages of the host for direct copies. A plug-in with this function
  // may read host memory that is not pinned as early as the call to `copy`.
  TfStatus (*pin)(void *state, uint32_t device, TfAddress address, size_t len, struct TfError *error);
  // Pinning. Undoes one `pin`, once no stream uses the pages.
  void (*unpin)(void *state, uint32_t device, TfAddress address, size_t len);
} TfPlugin;

// The call succeeded.
#define TF_OK 0

// The call failed, and its `TfError` says why.
#define TF_FAILED 1

// The device has no memory left. tensorferry frees what it has cached and tries again.
#define TF_OUT_OF_MEMORY 2

// From the host to the device.
#define TF_UPLOAD 0

// From the device to the host.
#define TF_DOWNLOAD 1

// Both ranges are on the device.
#define TF_WITHIN 2

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The one symbol that a plug-in exports. The table, and all it points to, stays valid for
// good. This function does not start the driver.
extern const struct TfPlugin *tensorferry_plugin(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENSORFERRY_H */

#pragma GCC visibility pop
