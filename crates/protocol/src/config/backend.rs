//! Which model backend runs a model, and from which file.

use super::validity::is_inside;
use super::{Config, Remark};

/// A backend, its platform and its file. Any one of the three implies the others.
type Format = (&'static str, &'static str, &'static str);

/// Where several fit, the first whose file exists is taken.
const FORMATS: [Format; 9] = [
    ("python", "", "model.py"),
    ("tensorflow", "tensorflow_savedmodel", "model.savedmodel"),
    ("onnxruntime", "onnxruntime_onnx", "model.onnx"),
    ("pytorch", "pytorch_libtorch", "model.pt"),
    ("pytorch", "torch_aoti", "model.pt2"),
    ("pytorch", "pytorch_libtorch", "model.py"),
    ("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    ("tensorrt", "tensorrt_plan", "model.plan"),
    ("openvino", "", "model.xml"),
];

/// The names by which a version's folder is recognised.
pub fn model_files() -> impl Iterator<Item = &'static str> {
    FORMATS.iter().map(|format| format.2)
}

impl Config {
    /// Whether the package has the code of the model's backend.
    pub fn has_built_in_backend(&self) -> bool {
        ["onnxruntime", "pytorch", "tensorflow"].contains(&&*self.settings.backend)
    }

    /// Backends and platforms that we know are written in lower case.
    pub(super) fn normalize_backend(&mut self) {
        let known = FORMATS.iter().flat_map(|it| [it.0, it.1]).chain(["ensemble"]);
        for field in [&mut self.settings.backend, &mut self.settings.platform] {
            if known.clone().any(|name| field.eq_ignore_ascii_case(name)) {
                field.make_ascii_lowercase();
            }
        }
    }

    /// What can be checked without the model's files.
    pub(super) fn check_backend(&self) -> Result<(), Remark> {
        let it = &self.settings;
        // A config may come from a client, who must not get to run the server's other files.
        for (field, name) in [("backend", &it.backend), ("runtime", &it.runtime)] {
            if name.contains('/') || name.starts_with('.') {
                return Err(
                    self.remark(&[field], format!("{field} '{name}' is a path, not a name"))
                );
            }
        }
        if !is_inside(&it.default_model_filename) {
            let cause =
                format!("'{}' is not inside the version's folder", it.default_model_filename);
            return Err(self.remark(&["default_model_filename"], cause));
        }
        let implied = FORMATS.iter().find(|format| format.1 == it.platform).map(|format| format.0);
        let cause = match (&*it.platform, &*it.backend, implied) {
            ("" | "python" | "ensemble", ..) => return Ok(()),
            (platform, "", None) => format!("platform '{platform}' is not supported"),
            // Beside a model's own code, a platform is only a label.
            (platform, backend, Some(implied))
                if ![implied, "python"].contains(&backend)
                    && FORMATS.iter().any(|format| format.0 == backend) =>
            {
                format!("platform '{platform}' belongs to backend '{implied}', not to '{backend}'")
            }
            _ => return Ok(()),
        };
        Err(self.remark(&["platform"], cause))
    }

    /// Fills in whichever of the backend, the platform and the file's name the config leaves out.
    /// `has_file` looks in a version's folder.
    pub fn choose_backend(&mut self, has_file: impl Fn(&str) -> bool) -> Result<(), Remark> {
        let it = &mut self.settings;
        if it.backend.is_empty() && !it.platform.is_empty() {
            let implied = FORMATS.iter().find(|format| format.1 == it.platform);
            it.backend = implied.map_or("python", |format| format.0).into();
        }
        let extension = |file: &str| file.rsplit_once('.').map(|it| it.1.to_ascii_lowercase());
        let named = &it.default_model_filename;
        let formats =
            FORMATS.iter().filter(|format| it.backend.is_empty() || format.0 == it.backend);
        // The earlier a sign, the more it counts.
        let chosen = formats.min_by_key(|&&(_, platform, file)| {
            let exists =
                if named.is_empty() { has_file(file) } else { extension(named) == extension(file) };
            (!exists, it.runtime != file, platform != it.platform || platform.is_empty())
        });
        if let Some(&(backend, platform, file)) = chosen {
            let fields = [&mut it.backend, &mut it.platform, &mut it.default_model_filename];
            for (field, value) in fields.into_iter().zip([backend, platform, file]) {
                if field.is_empty() {
                    *field = value.into();
                }
            }
        }
        self.check_choice()
    }

    fn check_choice(&self) -> Result<(), Remark> {
        let it = &self.settings;
        let (backend, runtime, file) = (&it.backend, &it.runtime, &it.default_model_filename);
        let is_python_based = runtime.ends_with(".py") && backend != "python";
        if !(runtime.is_empty() || is_python_based || *runtime == format!("libtriton_{backend}.so"))
        {
            let cause = format!("runtime '{runtime}' is not supported for backend '{backend}'");
            return Err(self.remark(&["runtime"], cause));
        }
        if backend == "python" && !file.ends_with(".py") {
            let cause = format!("'{file}' is not a .py file inside the version's folder");
            return Err(self.remark(&["default_model_filename"], cause));
        }
        Ok(())
    }
}
