//! Naming a device to another process, which may number its devices differently or not see it.

use serde::{Deserialize, Serialize};
use tensorferry_core::{Device, Error, Result, backend};

use crate::sys::Word64;

/// The backend's name, padded with zeroes to 32 bytes, and then the UUID.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Identity([[u8; 8]; 6]);

impl Identity {
    pub fn of(device: Device) -> Result<Self> {
        let (kind, uuid) = (device.device_type(), device.properties()?.uuid);
        for index in 0..device.index() {
            if kind.device(index)?.properties()?.uuid == uuid {
                return Err(Error::Device(format!(
                    "cannot send a tensor on {device}: its backend gives {kind}:{index} the same UUID"
                )));
            }
        }
        let (mut words, name) = ([[0; 8]; 6], kind.name().as_bytes());
        words.as_flattened_mut()[..name.len()].copy_from_slice(name);
        words.as_flattened_mut()[32..].copy_from_slice(&uuid);
        Ok(Self(words))
    }

    pub fn load(words: &[Word64; 6]) -> Self {
        Self(words.each_ref().map(|word| word.get().to_ne_bytes()))
    }

    pub fn store(&self, words: &[Word64; 6]) {
        words.iter().zip(self.0).for_each(|(word, bytes)| word.set(u64::from_ne_bytes(bytes)));
    }

    /// The device, as this process knows it.
    pub fn find(&self) -> Result<Device> {
        let (name, uuid) = self.0.as_flattened().split_at(32);
        let name = String::from_utf8_lossy(name).replace('\0', "");
        let search = || {
            let devices = backend(&name)?.devices()?;
            for &device in &devices {
                if device.properties()?.uuid == uuid {
                    return Ok(device);
                }
            }
            Err(Error::Device(format!("it is hidden from this process, which sees {devices:?}")))
        };
        search().map_err(|reason| {
            let uuid: String = uuid.iter().map(|byte| format!("{byte:02x}")).collect();
            Error::Device(format!("cannot use a tensor on the {name} device {uuid}: {reason}"))
        })
    }
}
