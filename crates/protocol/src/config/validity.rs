//! Configs that parse but make no sense.

use std::path::{Component, Path};

use super::{Config, Remark};
use crate::DataType;
use crate::schema::ModelTensorReshape;
use crate::schema::model_instance_group::Kind;
use crate::schema::model_warmup::input::InputDataType;
use crate::signature::ANY;
use crate::types::tensor::show;

/// Each instance is a process, and a member of the arena.
const MOST_INSTANCES: i32 = 256;

/// NumPy 1.26 has 32 dimensions, and one may be the batch.
const MOST_DIMS: usize = 31;

impl Config {
    /// What can be checked before the model has completed its config.
    pub(super) fn check_settings(&self, name: &str) -> Result<(), Remark> {
        let it = &self.settings;
        let refuse = |path: &[&str], cause: String| Err(self.remark(path, cause));
        if !it.name.is_empty() && it.name != name {
            let cause = format!("the model's name '{}' is not its folder's, '{name}'", it.name);
            return refuse(&["name", &it.name], cause);
        }
        if it.max_batch_size < 0 {
            return refuse(&["max_batch_size"], "max_batch_size must not be negative".into());
        }
        for group in &it.instance_group {
            if !(0..=MOST_INSTANCES).contains(&group.count) {
                let cause = format!("count is {}, not from 1 to {MOST_INSTANCES}", group.count);
                return refuse(&["instance_group", &group.count.to_string()], cause);
            }
            if matches!(group.kind(), Kind::Cpu | Kind::Model) && !group.gpus.is_empty() {
                let cause = format!("a group of {} cannot have gpus", group.kind().as_str_name());
                return refuse(&["instance_group", "gpus"], cause);
            }
        }
        const FORCE: &str = "FORCE_CPU_ONLY_INPUT_TENSORS";
        match self.parameter(FORCE) {
            None | Some("yes" | "no") => Ok(()),
            Some(other) => refuse(&[FORCE], format!("{FORCE} is '{other}', not 'yes' or 'no'")),
        }
    }

    pub(super) fn check_finished(&self) -> Result<(), Remark> {
        let it = &self.settings;
        let inputs = it.input.iter().map(|it| (&it.name, it.data_type, &it.dims, &it.reshape));
        let outputs = it.output.iter().map(|it| (&it.name, it.data_type, &it.dims, &it.reshape));
        for (side, ports) in [("input", inputs.collect::<Vec<_>>()), ("output", outputs.collect())]
        {
            for (index, &(name, datatype, dims, reshape)) in ports.iter().enumerate() {
                if ports[..index].iter().any(|other| other.0 == name) {
                    let cause = format!("{side} '{name}' is declared twice");
                    return Err(self.remark(&[side, name, name], cause));
                }
                if name.is_empty() {
                    let cause = format!("{side} number {} must specify 'name'", index + 1);
                    return Err(self.remark(&[side], cause));
                }
                check_port(datatype, dims, reshape).map_err(|cause| {
                    self.remark(&[side, name], format!("{side} '{name}' {cause}"))
                })?;
            }
        }
        // A config may come from a client, who must not get to read the server's other files.
        let labels = it.output.iter().map(|it| &it.label_filename);
        let samples = it.model_warmup.iter().flat_map(|it| it.inputs.values());
        let samples = samples.filter_map(|input| match &input.input_data_type {
            Some(InputDataType::InputDataFile(file)) => Some(file),
            _ => None,
        });
        if let Some(file) = labels.chain(samples).find(|file| !is_inside(file)) {
            return Err(self.remark(&[file], format!("'{file}' is not inside the model's folder")));
        }
        Ok(())
    }
}

pub(super) fn is_inside(file: &str) -> bool {
    Path::new(file).components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
}

pub(super) fn check_port(
    datatype: i32,
    dims: &[i64],
    reshape: &Option<ModelTensorReshape>,
) -> Result<(), String> {
    DataType::from_number(datatype).ok_or("must specify 'data_type'")?;
    if dims.is_empty() {
        return Err("must specify 'dims'; a scalar has dims: [1] and reshape: { shape: [] }".into());
    }
    let sizes = fixed_sizes(dims)?;
    match reshape {
        Some(it) if fixed_sizes(&it.shape)? != sizes => Err(format!(
            "has different size for dims {} and reshape {}",
            show(dims),
            show(&it.shape)
        )),
        _ => Ok(()),
    }
}

/// The number of elements in each run of fixed dimensions. A reshape must keep them all.
fn fixed_sizes(dims: &[i64]) -> Result<Vec<i64>, String> {
    if dims.len() > MOST_DIMS {
        return Err(format!("has more than {MOST_DIMS} dimensions"));
    }
    if dims.iter().any(|&len| len < 1 && len != ANY) {
        return Err(format!("has dims {}; each must be 1 or more, or -1 for any", show(dims)));
    }
    if dims.iter().try_fold(16i64, |bytes, len| bytes.checked_mul(len.abs())).is_none() {
        return Err(format!("has dims {}, whose size overflows", show(dims)));
    }
    Ok(dims.split(|&len| len == ANY).map(|run| run.iter().product()).collect())
}
