//! The device runtime on the simulated device, through the face that users have.

mod allocator;
mod blobs;
mod copies;
mod futures;
mod get_async;
mod registry;
mod rig;
mod streams;
