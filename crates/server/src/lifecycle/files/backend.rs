//! Finding the code of a model's backend.

use std::path::PathBuf;

use tensorferry_protocol::config::{Config, Remark};

use crate::base::Options;

/// Whose `TritonPythonModel` a worker runs.
#[derive(Clone)]
pub enum Backend {
    /// The model's own, in its version's folder.
    Python,
    /// That of this file in our package.
    BuiltIn(PathBuf),
    /// That of this file under `--backend-directory`.
    Custom(PathBuf),
}

impl Backend {
    /// For a config whose backend has been chosen.
    pub fn find(config: &Config, options: &Options) -> Result<Self, Remark> {
        let (name, runtime) = (&*config.settings.backend, &*config.settings.runtime);
        let (is_named, is_built_in) = (runtime.ends_with(".py"), config.has_built_in_backend());
        let file = options.backend_directory.join(name);
        let file = file.join(if is_named { runtime } else { "model.py" });
        if name == "python" {
            return Ok(Self::Python);
        }
        // As in Triton, a file replaces a built-in backend only for a model that names it.
        if file.is_file() && (is_named || !is_built_in) {
            return Ok(Self::Custom(std::path::absolute(&file).unwrap_or(file)));
        }
        if is_built_in && (!is_named || runtime == "model.py") {
            let folder = options.worker_script.with_file_name("backends").join(name);
            return Ok(Self::BuiltIn(folder.join("model.py")));
        }
        let instead = match name {
            "tensorrt" | "openvino" => "serve the model's ONNX export with backend 'onnxruntime'",
            _ => "call its library from a Python model",
        };
        let cause = format!(
            "backend '{name}' is not supported; {instead}, or put a Python-based backend at {} \
             (--backend-directory)",
            file.display()
        );
        let field =
            if config.remark(&["backend"], "").line.is_some() { "backend" } else { "platform" };
        Err(config.remark(&[field], cause))
    }
}
