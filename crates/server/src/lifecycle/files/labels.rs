//! The label files of a model's outputs.

use std::path::Path;

use tensorferry_protocol::config::Config;

use super::source::read_text;
use crate::model::Labels;

/// No list of labels is near this size. A file of weights that was named by mistake may be.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// Reads each `label_filename` in the model's folder.
pub fn read(config: &Config, folder: &Path) -> Result<Labels, String> {
    let labelled = config.settings.output.iter().filter(|it| !it.label_filename.is_empty());
    let labels = labelled.map(|output| {
        let file = folder.join(&output.label_filename);
        let refuse = |cause| format!("label file {}{cause}", file.display());
        let text =
            read_text(&file, MAX_FILE_BYTES).map_err(|error| refuse(format!(": {error}")))?;
        if text.trim().is_empty() {
            return Err(refuse(" is empty".into()));
        }
        let lines = text.split_terminator('\n').zip(1..).map(|(line, number)| {
            if line.contains([char::REPLACEMENT_CHARACTER, '\0']) {
                return Err(refuse(format!(":{number}: this is not UTF-8; save the file as that")));
            }
            Ok(line.trim_end().to_owned())
        });
        Ok((output.name.clone(), lines.collect::<Result<_, _>>()?))
    });
    labels.collect()
}
