//! A model's chat template, in Jinja as Hugging Face's tokenizers run it.

use std::fmt::Write;

use chrono::Local;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind};
use regex_lite::Regex;
use serde::Serialize;
use serde_json::ser::PrettyFormatter;
use serde_json::{Map, Serializer, Value};
use tensorferry_protocol::{Result, invalid};

const NAME: &str = "chat_template";

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// `bos_token` and the like.
    tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// From settings in the form of `tokenizer_config.json`, if they have a template.
    pub fn new(settings: &Map<String, Value>) -> Option<Result<Self, String>> {
        let source = match settings.get(NAME)? {
            Value::Array(all) => &all.iter().find(|it| it["name"] == "default")?["template"],
            Value::Object(all) => all.get("default")?,
            source => source,
        };
        let token = |(name, value): (&String, &Value)| {
            let text = value.as_str().or(value["content"].as_str());
            Some((name.clone(), text.filter(|_| name.ends_with("_token"))?.into()))
        };
        let tokens = settings.iter().filter_map(token).collect();
        let environment = compile(source.as_str()?).map_err(|error| error.to_string());
        Some(environment.map(|environment| Self { environment, tokens }))
    }

    pub fn render(&self, mut variables: Map<String, Value>) -> Result<String> {
        variables.extend(self.tokens.clone());
        for absent in ["tools", "documents"] {
            variables.entry(absent).or_insert(Value::Null);
        }
        let template = self.environment.get_template(NAME);
        let prompt = template.and_then(|it| it.render(Serde(variables)));
        prompt.map_err(|error| invalid!("the model's chat template failed: {error}"))
    }
}

fn compile(source: &str) -> Result<Environment<'static>, Error> {
    let failure = |message: String| Error::new(ErrorKind::InvalidOperation, message);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", move |message| Err::<String, _>(failure(message)));
    environment.add_function("strftime_now", move |format: String| {
        let (now, mut text) = (Local::now(), String::new());
        write!(text, "{}", now.format(&format)).map(|()| text).map_err(|_| failure(format))
    });
    environment.add_filter("tojson", to_json);
    environment
        .add_test("iterable", |it: &minijinja::Value| !it.is_none() && it.try_iter().is_ok());
    // This block marks the assistant's text for training, and renders as its contents.
    let tag = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("it is valid");
    environment
        .add_template_owned(NAME, tag.replace_all(source, "${1}${2}with${3}").into_owned())?;
    Ok(environment)
}

/// Python's `json.dumps`, to the byte. Jinja's own filter would escape for HTML.
fn to_json(Serde(mut value): Serde<Value>, options: Kwargs) -> Result<String, Error> {
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width));
    let (is_sorted, is_ascii) = (flag("sort_keys")?, flag("ensure_ascii")?);
    options.assert_all_used()?;
    if is_sorted {
        value.sort_all_objects();
    }
    // The only line ends in the text are those of the layout, which is Python's with an indent.
    let mut bytes = Vec::new();
    let layout = PrettyFormatter::with_indent(indent.as_deref().unwrap_or("").as_bytes());
    value.serialize(&mut Serializer::with_formatter(&mut bytes, layout)).expect("it is JSON");
    let mut text = String::from_utf8(bytes).expect("it is JSON");
    if indent.is_none() {
        text = text.replace(",\n", ", ").replace('\n', "");
    }
    if is_ascii {
        let escape = |unit| {
            if unit < 127 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") }
        };
        text = text.encode_utf16().map(escape).collect();
    }
    Ok(text)
}
