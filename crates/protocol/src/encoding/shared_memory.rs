//! The HTTP bodies that register a client's shared memory.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::schema::{CudaSharedMemoryRegisterRequest, SystemSharedMemoryRegisterRequest};
use crate::types::json::Reader;
use crate::{Result, invalid};

fn required<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| invalid!("Shared memory register request has no '{name}' field"))
}

/// The body of an HTTP request to register the system region `name`.
pub fn decode_system(
    name: &str,
    json: &[u8],
    deepest: usize,
) -> Result<SystemSharedMemoryRegisterRequest> {
    let (mut key, mut offset, mut byte_size) = (None, 0, None);
    Reader::document(json, deepest, |member, reader| match member {
        _ if reader.skip_null()? => Ok(()),
        "key" => reader.string().map(|text| key = Some(text.into_owned())),
        "offset" => reader.parameter(member)?.count(member).map(|it| offset = it),
        "byte_size" => reader.parameter(member)?.count(member).map(|it| byte_size = Some(it)),
        _ => reader.skip(),
    })?;
    let (key, byte_size) = (required(key, "key")?, required(byte_size, "byte_size")?);
    Ok(SystemSharedMemoryRegisterRequest { name: name.into(), key, offset, byte_size })
}

/// Reads the body of a request to register a CUDA region.
pub fn decode_cuda(
    name: &str,
    json: &[u8],
    deepest: usize,
) -> Result<CudaSharedMemoryRegisterRequest> {
    let (mut handle, mut device_id, mut byte_size) = (None, None, None);
    Reader::document(json, deepest, |member, reader| match member {
        _ if reader.skip_null()? => Ok(()),
        "raw_handle" => reader.object(|member, reader| match member {
            "b64" => reader.string().map(|text| handle = Some(text)),
            _ => reader.skip(),
        }),
        "device_id" => reader.integer().map(|it| device_id = Some(it)),
        "byte_size" => reader.parameter(member)?.count(member).map(|it| byte_size = Some(it)),
        _ => reader.skip(),
    })?;
    // Triton's C++ client breaks the text into lines.
    let text: String = required(handle, "raw_handle")?.split_ascii_whitespace().collect();
    let handle =
        STANDARD.decode(text).map_err(|error| invalid!("'raw_handle' is not base64: {error}"))?;
    Ok(CudaSharedMemoryRegisterRequest {
        name: name.into(),
        raw_handle: handle.into(),
        device_id: required(device_id, "device_id")?,
        byte_size: required(byte_size, "byte_size")?,
    })
}
