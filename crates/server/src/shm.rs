//! The shared memory that clients have registered: files in /dev/shm, and CUDA allocations.
//!
//! A client can write its memory at any time and a model can write its inputs, so no model ever
//! sees a region. An input is copied once, into the arena, and an output once, out of it.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rustix::fs::OFlags;
use tensorferry::{Device, Error, Foreign, backend};
use tensorferry_protocol::schema::{
    CudaSharedMemoryRegisterRequest, SystemSharedMemoryRegisterRequest,
    cuda_shared_memory_status_response as cuda, system_shared_memory_status_response as system,
};
use tensorferry_protocol::{Code, Failure, Result, Span, Tensor, invalid};

use crate::base::{Options, block_if_large, locked};
use crate::wire::{Payload, payload};

/// Each keeps a descriptor and a mapping.
const MAX_REGIONS: usize = 8192;
const MAX_NAME_BYTES: usize = 1024;

pub struct Regions {
    are_allowed: bool,
    named: Mutex<BTreeMap<String, Arc<Region>>>,
}

/// Which of the two extensions a region was registered through. They share their names.
#[derive(Clone, Copy, PartialEq)]
pub enum Extension {
    System,
    Cuda,
}

#[derive(Clone)]
pub enum RegionStatus {
    System(system::RegionStatus),
    Cuda(cuda::RegionStatus),
}

struct Region {
    status: RegionStatus,
    len: usize,
    device: Device,
    /// Taken when it is unregistered, which thus waits for copies: the client frees it next.
    memory: RwLock<Option<Foreign>>,
}

/// A span that lies inside its region.
pub struct RegionSlice {
    region: Arc<Region>,
    span: Span,
}

impl RegionStatus {
    fn extension(&self) -> Extension {
        match self {
            Self::System(_) => Extension::System,
            Self::Cuda(_) => Extension::Cuda,
        }
    }
}

impl Regions {
    pub fn new(options: &Options) -> Self {
        Self { are_allowed: options.allow_client_shm, named: Mutex::default() }
    }

    fn permit(&self) -> Result<()> {
        let refusal = "Client shared memory is disabled; start the server with --allow-client-shm";
        if self.are_allowed { Ok(()) } else { Err(Code::Unsupported.because(refusal)) }
    }

    pub fn register_system(&self, request: SystemSharedMemoryRegisterRequest) -> Result<()> {
        self.permit()?;
        let SystemSharedMemoryRegisterRequest { name, key, offset, byte_size } = request;
        let file = open(&key)
            .map_err(|error| invalid!("Unable to open shared memory region: '{key}': {error}"))?;
        let status =
            system::RegionStatus { name: name.clone(), key: key.clone(), offset, byte_size };
        let unfit =
            |error| Error::Invalid(format!("Invalid shared memory region: '{key}': {error}"));
        self.add(name, RegionStatus::System(status), byte_size, |len| {
            Foreign::in_file(file, offset, len).map_err(unfit)
        })
    }

    pub fn register_cuda(&self, request: CudaSharedMemoryRegisterRequest) -> Result<()> {
        self.permit()?;
        let CudaSharedMemoryRegisterRequest { name, raw_handle, device_id, byte_size } = request;
        let status =
            cuda::RegionStatus { name: name.clone(), device_id: device_id as u64, byte_size };
        self.add(name, RegionStatus::Cuda(status), byte_size, |len| {
            let devices = backend("cuda")?.devices()?;
            let device = devices.iter().find(|it| i64::from(it.index()) == device_id);
            let absent = || Error::Invalid(format!("there is no device {device_id}"));
            Foreign::on_device(*device.ok_or_else(absent)?, &raw_handle, len)
        })
    }

    fn add(
        &self,
        name: String,
        status: RegionStatus,
        len: u64,
        map: impl FnOnce(usize) -> tensorferry::Result<Foreign>,
    ) -> Result<()> {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return Err(invalid!("a shared memory region's name has 1 to {MAX_NAME_BYTES} bytes"));
        }
        let len = len as usize;
        let memory = map(len).map_err(|error| {
            invalid!("failed to register shared memory region '{name}': {error}")
        })?;
        let region = Region { status, len, device: memory.device(), memory: Some(memory).into() };
        let mut named = locked(&self.named);
        if named.contains_key(&name) {
            let cause = format!("shared memory region '{name}' already in manager");
            return Err(Code::AlreadyExists.because(cause));
        }
        if named.len() == MAX_REGIONS {
            let cause = format!("{MAX_REGIONS} shared memory regions are registered already");
            return Err(Code::Unavailable.because(cause));
        }
        named.insert(name, Arc::new(region));
        Ok(())
    }

    /// An empty name means all. Once this returns, the memory is not touched again.
    pub fn unregister(&self, extension: Extension, name: &str) {
        let is_meant = |its_name: &String, region: &mut Arc<Region>| {
            region.status.extension() == extension && (name.is_empty() || its_name == name)
        };
        let gone: Vec<_> = locked(&self.named).extract_if(.., is_meant).collect();
        for (_, region) in gone {
            region.memory.write().unwrap_or_else(PoisonError::into_inner).take();
        }
    }

    /// An empty name means all.
    pub fn status(&self, extension: Extension, name: &str) -> Result<Vec<RegionStatus>> {
        let named = locked(&self.named);
        let meant =
            named.iter().filter(|it| name.is_empty() || it.0 == name).map(|it| &it.1.status);
        let found: Vec<_> = meant.filter(|it| it.extension() == extension).cloned().collect();
        if found.is_empty() && !name.is_empty() {
            let kind = if extension == Extension::System { "system" } else { "cuda" };
            let cause = format!("Unable to find {kind} shared memory region: '{name}'");
            return Err(Code::NotFound.because(cause));
        }
        Ok(found)
    }

    pub fn slice(&self, span: Span) -> Result<RegionSlice> {
        self.permit()?;
        let Span { region: name, offset, len } = &span;
        let region = locked(&self.named).get(name).cloned().ok_or_else(|| {
            Code::NotFound.because(format_args!("Unable to find shared memory region: '{name}'"))
        })?;
        if offset.checked_add(*len).is_none_or(|end| end > region.len) {
            let what = if *offset >= region.len { "offset" } else { "offset + byte size" };
            return Err(invalid!(
                "Invalid {what} for shared memory region: '{name}': {len} bytes at {offset} do not \
                 fit in {}",
                region.len
            ));
        }
        Ok(RegionSlice { region, span })
    }
}

/// Opens what `shm_open` would, and nothing that lies elsewhere.
fn open(key: &str) -> io::Result<File> {
    let name = key.trim_start_matches('/');
    if name.contains('/') {
        return Err(io::Error::other("a key may have a slash only at its start"));
    }
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32;
    OpenOptions::new()
        .read(true)
        .write(true)
        .custom_flags(flags)
        .open(Path::new("/dev/shm").join(name))
}

impl RegionSlice {
    pub fn device(&self) -> Device {
        self.region.device
    }

    /// Fills a tensor with the slice's bytes, as they are now.
    pub fn read(&self, tensor: &tensorferry::Tensor) -> Result<()> {
        self.copy(tensor, |memory| memory.read(self.span.offset, tensor))
    }

    /// Refuses an output that is larger than the slice.
    pub fn check_room(&self, output: &Tensor<Payload>) -> Result<()> {
        let (name, room, len) = (&output.name, self.span.len, output.data.nbytes());
        if len <= room {
            return Ok(());
        }
        Err(invalid!(
            "shared memory size specified with the request for output '{name}' ({room} bytes) \
                 should be at least {len} bytes to hold the results"
        ))
    }

    /// Writes elements that have passed [`Self::check_room`].
    pub fn write(&self, elements: Payload) -> Result<()> {
        let tensor = match elements {
            Payload::Tensor(tensor) => tensor,
            Payload::Inline(bytes) => {
                let shape = [bytes.len()];
                tensorferry::Tensor::from_vec(bytes.to_vec(), &shape).map_err(payload::failure)?
            }
        };
        self.copy(&tensor, |memory| memory.write(self.span.offset, &tensor))
    }

    fn copy(
        &self,
        ours: &tensorferry::Tensor,
        copy: impl FnOnce(&Foreign) -> tensorferry::Result<()>,
    ) -> Result<()> {
        // A device may keep us waiting, however few the bytes.
        let on_host = ours.device().is_host() && self.region.device.is_host();
        block_if_large(if on_host { ours.nbytes() / 32 } else { usize::MAX }, || {
            match &*self.region.memory.read().unwrap_or_else(PoisonError::into_inner) {
                Some(memory) => copy(memory).map_err(|error| self.failure(error)),
                None => Err(self.failure("it was unregistered while the request ran")),
            }
        })
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Failure {
        invalid!("cannot use shared memory region '{}': {cause}", self.span.region)
    }
}
