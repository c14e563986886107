//! The server's log: one line an entry, whatever a client or a model put in it.

use std::fmt::{Display, Write as _};
use std::fs::File;
use std::io::{self, Write};
use std::panic::Location;
use std::path::Path;
use std::sync::Mutex;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tensorferry_protocol::{Code, Parameter, Parameters, Result, invalid};

use super::sync::locked;

/// The levels of `triton_python_backend_utils.Logger`, in the order of their numbers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[expect(missing_docs)]
pub enum Level {
    Info,
    Warning,
    Error,
    Verbose,
}

/// Triton's `--log-format`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Format {
    #[serde(rename = "default")]
    Default,
    #[serde(rename = "ISO8601")]
    Iso8601,
}

/// What can be changed while the server runs, under the names of Triton's logging extension.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Settings {
    log_info: bool,
    log_warning: bool,
    log_error: bool,
    log_verbose_level: u32,
    log_format: Format,
}

pub struct Log {
    settings: Mutex<Settings>,
    file: Option<File>,
    file_name: String,
}

impl Log {
    pub fn open(settings: Settings, path: Option<&Path>) -> Result<Self, String> {
        let file = path.map(|path| {
            let opened = File::options().append(true).create(true).open(path);
            opened.map_err(|error| format!("cannot open {}: {error}", path.display()))
        });
        let file_name = path.map(|path| path.display().to_string()).unwrap_or_default();
        Ok(Self { settings: Mutex::new(settings), file: file.transpose()?, file_name })
    }

    /// The line is laid out as Triton's, which log collectors are set up to read.
    #[track_caller]
    pub fn write(&self, level: Level, message: impl Display) {
        let it = *locked(&self.settings);
        if ![it.log_info, it.log_warning, it.log_error, it.log_verbose_level > 0][level as usize] {
            return;
        }
        // As in 2031-12-25T22:27:18.349530Z.
        let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let letter = ['I', 'W', 'E', 'I'][level as usize];
        let head = match it.log_format {
            Format::Default => format!("{letter}{}{} {}", &now[5..7], &now[8..10], &now[11..26]),
            Format::Iso8601 => format!("{}Z {letter}", &now[..19]),
        };
        let (location, pid) = (Location::caller(), std::process::id());
        let (file, message) = (location.file().rsplit('/').next(), one_line(&message.to_string()));
        let line = format!("{head} {pid} {}:{}] {message}\n", file.unwrap_or(""), location.line());
        // There is nowhere to report that the log cannot be written.
        let _ = match self.file.as_ref() {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => io::stderr().write_all(line.as_bytes()),
        };
    }

    /// Makes all of the changes or none, and returns every setting.
    pub fn change(&self, changes: Parameters) -> Result<Map<String, Value>> {
        let mut settings = locked(&self.settings);
        let mut changed = *settings;
        for (key, value) in changes {
            if key == "log_file" {
                let cause = "log file location can not be updated through network protocol";
                return Err(Code::Unsupported.because(cause));
            }
            let mut all = json!(changed);
            all[&key] = match value {
                Parameter::Bool(flag) => flag.into(),
                Parameter::Int(number) => number.into(),
                Parameter::UInt(number) => number.into(),
                Parameter::Float(number) => number.into(),
                Parameter::Text(text) | Parameter::Json(text) => text.into(),
            };
            changed =
                serde_json::from_value(all).map_err(|it| invalid!("setting '{key}': {it}"))?;
        }
        *settings = changed;
        let mut all = json!(changed).as_object().cloned().unwrap_or_default();
        all.insert("log_file".into(), self.file_name.clone().into());
        Ok(all)
    }
}

/// The text with escapes for what could start a line or command a terminal.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}') {
            let _ = write!(line, "{}", letter.escape_default());
        } else {
            line.push(letter);
        }
    }
    line
}
