//! A model's chat template, in Jinja as Hugging Face's tokenizers run it.

use std::fmt::Write;
use std::time::SystemTime;

use chrono::{DateTime, Utc};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use regex_lite::Regex;
use serde_json::{Map, Value};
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
        let (now, mut text) = (DateTime::<Utc>::from(SystemTime::now()), String::new());
        write!(text, "{}", now.format(&format)).map(|()| text).map_err(|_| failure(format))
    });
    // This block marks the assistant's text for training, and renders as its contents.
    let tag = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("it is valid");
    environment
        .add_template_owned(NAME, tag.replace_all(source, "${1}${2}with${3}").into_owned())?;
    Ok(environment)
}
