//! The loader, found at run time, and the devices that it offers.

use std::error::Error as _;
use std::fs::File;

use ash::vk;
use tensorferry::{Error, Result};

use crate::adapter::Adapter;
use crate::{failed, validation};

const INSTALL_A_DRIVER: &str = "install the GPU's Vulkan driver (on Debian, mesa-vulkan-drivers \
                                has those for AMD and Intel, and one that runs on the CPU)";

/// Dropping it unloads the drivers and ends their threads.
pub struct Instance {
    pub raw: ash::Instance,
    /// Keeps the loader's code mapped.
    entry: ash::Entry,
}

impl Instance {
    /// An instance with no layer of ours.
    pub fn plain() -> Result<Self> {
        Self::create(vk::InstanceCreateInfo::default())
    }

    /// An instance whose mistakes are written to `log`. It must never be dropped.
    pub fn validated(log: File) -> Result<Self> {
        let mut features = validation::features();
        let this = Self::create(validation::instance_info().push_next(&mut features))?;
        validation::report(&this.entry, &this.raw, log)?;
        Ok(this)
    }

    fn create(info: vk::InstanceCreateInfo<'_>) -> Result<Self> {
        // SAFETY: this is the system's loader, and it outlives the instance.
        let entry = unsafe { ash::Entry::load() }.map_err(|error| {
            let cause = error.source().unwrap_or(&error);
            Error::Device(format!(
                "there is no Vulkan loader ({cause}); install one (libvulkan1 on Debian), and \
                 {INSTALL_A_DRIVER}"
            ))
        })?;
        // The newest version that is used, not the oldest that will do.
        let application = vk::ApplicationInfo::default()
            .engine_name(c"tensorferry")
            .api_version(vk::API_VERSION_1_3);
        // SAFETY: the description outlives the call.
        match unsafe { entry.create_instance(&info.application_info(&application), None) } {
            Ok(raw) => Ok(Self { raw, entry }),
            Err(vk::Result::ERROR_LAYER_NOT_PRESENT) => Err(validation::missing_layer()),
            Err(code) => Err(no_device(&format!("no Vulkan driver starts ({code:?})"))),
        }
    }

    /// The devices that can be used, at least one, with the fastest kinds first.
    pub fn adapters(&self) -> Result<Vec<Adapter>> {
        // SAFETY: the instance lives.
        let all = match unsafe { self.raw.enumerate_physical_devices() } {
            // This is how the loader says that no driver has a device.
            Err(vk::Result::ERROR_INITIALIZATION_FAILED) => Vec::new(),
            all => all.map_err(failed("list its devices"))?,
        };
        let (mut usable, mut faults) = (Vec::<Adapter>::new(), String::new());
        for physical in all {
            match Adapter::describe(&self.raw, physical, &usable) {
                Ok(adapter) => usable.push(adapter),
                Err(fault) => faults += &format!("; {fault}"),
            }
        }
        if usable.is_empty() {
            return Err(no_device(&format!("Vulkan has no usable device{faults}")));
        }
        usable.sort_by_key(|adapter| adapter.rank);
        Ok(usable)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: an instance that has children is kept for good.
        unsafe { self.raw.destroy_instance(None) }
    }
}

fn no_device(cause: &str) -> Error {
    Error::Device(format!("{cause}; {INSTALL_A_DRIVER}"))
}
