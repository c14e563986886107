//! The server's log: one line an entry, whatever a client or a model put in it.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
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

/// `--log-format`: Triton's two, and our own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Format {
    #[default]
    #[serde(rename = "default")]
    Default,
    #[serde(rename = "ISO8601")]
    Iso8601,
    #[serde(rename = "json")]
    Json,
}

/// What can be changed while the server runs, under the names of Triton's logging extension.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    log_info: bool,
    log_warning: bool,
    log_error: bool,
    log_verbose_level: u32,
    log_format: Format,
}

pub struct Log {
    settings: Mutex<Settings>,
    /// Requests ask this, and so take no lock.
    is_verbose: AtomicBool,
    /// For a person, whose tracebacks should keep their lines.
    breaks_lines: bool,
    path: Option<PathBuf>,
    file: Mutex<Option<File>>,
}

impl Log {
    pub fn open(
        settings: Settings,
        path: Option<&Path>,
        breaks_lines: bool,
    ) -> Result<Self, String> {
        let log = Self {
            settings: Mutex::new(settings),
            is_verbose: AtomicBool::new(settings.log_verbose_level > 0),
            breaks_lines,
            path: path.map(PathBuf::from),
            file: Mutex::default(),
        };
        log.reopen().map(|()| log)
    }

    /// Goes on in the file that has the log's name now. If that fails, the old one stays.
    pub fn reopen(&self) -> Result<(), String> {
        let Some(path) = &self.path else { return Ok(()) };
        let opened = File::options().append(true).create(true).open(path);
        let file = opened.map_err(|error| format!("cannot open {}: {error}", path.display()))?;
        *locked(&self.file) = Some(file);
        Ok(())
    }

    pub fn is_verbose(&self) -> bool {
        self.is_verbose.load(Relaxed)
    }

    /// Whether plain text on the standard streams would get in among lines of JSON.
    pub fn owns_output(&self) -> bool {
        self.path.is_none() && locked(&self.settings).log_format == Format::Json
    }

    /// The line is laid out as Triton's, which log collectors are set up to read.
    #[track_caller]
    pub fn write(&self, level: Level, message: impl Display) {
        self.write_with(level, message, Map::new);
    }

    /// Like [`Self::write`], with more members for a line of JSON.
    #[track_caller]
    pub fn write_with(
        &self,
        level: Level,
        message: impl Display,
        more: impl FnOnce() -> Map<String, Value>,
    ) {
        let it = *locked(&self.settings);
        if ![it.log_info, it.log_warning, it.log_error, it.log_verbose_level > 0][level as usize] {
            return;
        }
        // As in 2031-12-25T22:27:18.349530Z.
        let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let (location, pid, message) =
            (Location::caller(), std::process::id(), message.to_string());
        let source =
            format!("{}:{}", location.file().rsplit('/').next().unwrap_or(""), location.line());
        let letter = ['I', 'W', 'E', 'I'][level as usize];
        let plain = |head: String| {
            let lines = message.split(|letter| letter == '\n' && self.breaks_lines).map(one_line);
            format!("{head} {pid} {source}] {}\n", Vec::from_iter(lines).join("\n    "))
        };
        let line = match it.log_format {
            Format::Default => {
                plain(format!("{letter}{}{} {}", &now[5..7], &now[8..10], &now[11..26]))
            }
            Format::Iso8601 => plain(format!("{}Z {letter}", &now[..19])),
            Format::Json => {
                let level = ["info", "warning", "error", "debug"][level as usize];
                let mut entry = json!({ "time": now, "level": level, "pid": pid, "source": source, "message": message });
                more().into_iter().for_each(|(name, value)| entry[name] = value);
                escape(&entry.to_string(), |letter| format!("\\u{:04x}", u32::from(letter))) + "\n"
            }
        };
        // There is nowhere to report that the log cannot be written.
        let _ = match &mut *locked(&self.file) {
            Some(file) => file.write_all(line.as_bytes()),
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
        self.is_verbose.store(changed.log_verbose_level > 0, Relaxed);
        let mut all = json!(changed).as_object().cloned().unwrap_or_default();
        let file = self.path.as_deref().map(Path::to_string_lossy).unwrap_or_default();
        all.insert("log_file".into(), file.into());
        Ok(all)
    }
}

/// The text with escapes for what could start a line or command a terminal.
pub fn one_line(text: &str) -> String {
    escape(text, |letter| letter.escape_default().to_string())
}

fn escape(text: &str, escaped: impl Fn(char) -> String) -> String {
    let mut line = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}') {
            line += &escaped(letter);
        } else {
            line.push(letter);
        }
    }
    line
}
