//! The methods of the shared-memory extensions.

use bytes::Bytes;
use prost::Message;
use tensorferry_protocol::grpc::parse;
use tensorferry_protocol::{Code, Result, schema};

use crate::shm::{Extension, RegionStatus, Regions};

/// Returns the encoded response. It may wait for a copy or a driver.
pub fn answer(regions: &Regions, method: &str, bytes: Bytes) -> Result<Vec<u8>> {
    match method {
        "SystemSharedMemoryRegister" => regions.register_system(parse(bytes)?)?,
        "CudaSharedMemoryRegister" => regions.register_cuda(parse(bytes)?)?,
        "SystemSharedMemoryUnregister" => {
            let schema::SystemSharedMemoryUnregisterRequest { name } = parse(bytes)?;
            regions.unregister(Extension::System, &name);
        }
        "CudaSharedMemoryUnregister" => {
            let schema::CudaSharedMemoryUnregisterRequest { name } = parse(bytes)?;
            regions.unregister(Extension::Cuda, &name);
        }
        "SystemSharedMemoryStatus" => {
            let schema::SystemSharedMemoryStatusRequest { name } = parse(bytes)?;
            return regions.status(Extension::System, &name).map(encode);
        }
        "CudaSharedMemoryStatus" => {
            let schema::CudaSharedMemoryStatusRequest { name } = parse(bytes)?;
            return regions.status(Extension::Cuda, &name).map(encode);
        }
        _ => return Err(Code::Unsupported.because(format_args!("{method} is not supported"))),
    }
    // Those responses have no fields.
    Ok(Vec::new())
}

/// The regions are all of one extension, and the other's response is empty.
fn encode(regions: Vec<RegionStatus>) -> Vec<u8> {
    let mut system = schema::SystemSharedMemoryStatusResponse::default();
    let mut cuda = schema::CudaSharedMemoryStatusResponse::default();
    for status in regions {
        match status {
            RegionStatus::System(it) => drop(system.regions.insert(it.name.clone(), it)),
            RegionStatus::Cuda(it) => drop(cuda.regions.insert(it.name.clone(), it)),
        }
    }
    [system.encode_to_vec(), cuda.encode_to_vec()].concat()
}
