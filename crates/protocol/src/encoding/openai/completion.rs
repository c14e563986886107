//! The requests of `/v1/completions` and `/v1/chat/completions`.

use serde_json::{Map, Value, json};

use super::{
    Error, FINISH_REASON, Fields, INPUT_TOKENS, OUTPUT_TOKENS, Result, TEXT_INPUT, TEXT_OUTPUT,
    ask_for,
};
use crate::{DataType, Port, Signature, invalid};

const SAMPLING: &str = "sampling_parameters";

/// OpenAI's limit on `n`, and ours on all of a request's choices.
const MOST_CHOICES: usize = 128;
const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;

/// OpenAI's default for completions. Chat has none.
const DEFAULT_MAX_TOKENS: u64 = 16;

/// For a chat with a model that must be given a number.
const REQUIRED_MAX_TOKENS: u64 = 256;

pub(super) fn generates_text(signature: &Signature) -> bool {
    let is_text = |port: Option<&Port>| port.is_some_and(|it| it.datatype == DataType::Bytes);
    is_text(signature.input(TEXT_INPUT)) && is_text(signature.output(TEXT_OUTPUT))
}

/// One request for text. Its choices are numbered prompt by prompt.
pub struct Completion {
    /// Whether the client wants events.
    pub is_streamed: bool,
    /// The outputs to ask the model for.
    pub outputs: Vec<String>,
    pub(super) is_chat: bool,
    pub(super) prompts: Vec<String>,
    pub(super) choices_per_prompt: usize,
    pub(super) echoes: bool,
    pub(super) streams_usage: bool,
    /// The stop sequences that the server looks for, since the model has no input for them.
    pub(super) stops: Vec<String>,
    /// The inputs that tell the model what to send.
    switches: Map<String, Value>,
    sampling: Map<String, Value>,
    seed: Option<i64>,
}

impl Completion {
    /// From the fields of `/v1/completions`.
    pub fn of_prompt(signature: &Signature, mut fields: Fields) -> Result<Self> {
        let prompts = fields.texts("prompt", MOST_CHOICES)?;
        if prompts.is_empty() {
            return Err(Error::of_field("prompt", "is required"));
        }
        let echoes = fields.take("echo")?.unwrap_or(false);
        fields.0.entry("max_tokens").or_insert(DEFAULT_MAX_TOKENS.into());
        Ok(Self { echoes, ..Self::new(signature, fields, prompts)? })
    }

    /// From the fields of `/v1/chat/completions`. `render` makes the prompt from the variables of
    /// a chat template.
    pub fn of_chat(
        signature: &Signature,
        mut fields: Fields,
        render: impl FnOnce(Map<String, Value>) -> crate::Result<String>,
    ) -> Result<Self> {
        let messages: Vec<Map<String, Value>> = fields.require("messages")?;
        if messages.is_empty() {
            return Err(Error::of_field("messages", "must not be empty"));
        }
        let messages = messages.into_iter().map(plain_message).collect::<Result<Value>>()?;
        let mut variables: Map<_, _> = fields.take("chat_template_kwargs")?.unwrap_or_default();
        let adds_prompt = fields.take("add_generation_prompt")?.unwrap_or(true);
        variables.insert("messages".into(), messages);
        variables.insert("add_generation_prompt".into(), Value::Bool(adds_prompt));
        if signature.input("max_tokens").is_some_and(|it| !it.optional) {
            fields.0.entry("max_tokens").or_insert(REQUIRED_MAX_TOKENS.into());
        }
        let mut completion = Self::new(signature, fields, vec![String::new()])?;
        (completion.is_chat, completion.prompts[0]) = (true, render(variables)?);
        Ok(completion)
    }

    fn new(signature: &Signature, mut fields: Fields, prompts: Vec<String>) -> Result<Self> {
        if !generates_text(signature) {
            let cause = invalid!(
                "model '{}' does not generate text: it needs the input {TEXT_INPUT} and the output \
                 {TEXT_OUTPUT}, both of TYPE_STRING",
                signature.model
            );
            return Err(Error(cause, Some("model".into())));
        }
        let (choices_per_prompt, most) =
            (fields.take("n")?.unwrap_or(1), MOST_CHOICES / prompts.len());
        if !(1..=most).contains(&choices_per_prompt) {
            return Err(Error::of_field("n", format_args!("must be from 1 to {most}")));
        }
        fields.refuse("best_of", &[json!(choices_per_prompt)])?;
        refuse_unsupported(&mut fields)?;
        let is_streamed = fields.take("stream")?.unwrap_or(false);
        let options: Value = fields.take("stream_options")?.unwrap_or_default();

        let older = fields.take::<u32>("max_tokens")?;
        let max_tokens = fields.take("max_completion_tokens")?.or(older);
        fields.0.extend(max_tokens.map(|count| ("max_tokens".into(), count.into())));
        fields.check_range("temperature", 0.0, 2.0)?;
        fields.check_range("top_p", 0.0, 1.0)?;
        fields.check_range("frequency_penalty", -2.0, 2.0)?;
        fields.check_range("presence_penalty", -2.0, 2.0)?;

        let mut stops = fields.texts("stop", MOST_STOPS)?;
        stops.retain(|stop| !stop.is_empty());
        if stops.iter().any(|stop| stop.len() > LONGEST_STOP) {
            return Err(Error::of_field("stop", format_args!("is over {LONGEST_STOP} bytes long")));
        }
        let has = |input: &&str| signature.input(input).is_some();
        // TensorRT-LLM's `stop` is a flag that cancels a request.
        let takes_text =
            |name: &&str| signature.input(name).map(|it| it.datatype == DataType::Bytes);
        let name = ["stop_words", "stop"].into_iter().find(|it| takes_text(it) == Some(true));
        if let Some(name) = name.or((!has(&"stop")).then_some("stop")).filter(|_| !stops.is_empty())
        {
            fields.0.insert(name.into(), json!(stops));
            if has(&name) || has(&SAMPLING) {
                stops.clear();
            }
        }

        let switches = [
            ("stream", is_streamed && signature.decoupled),
            ("exclude_input_in_output", true),
            ("exclude_input_from_output", true),
        ];
        let switches = switches.into_iter().filter(|it| has(&it.0));
        let mut switches = switches.map(|(name, is_on)| (name.into(), is_on.into())).collect();
        let reports = [TEXT_OUTPUT, FINISH_REASON, INPUT_TOKENS, OUTPUT_TOKENS];
        Ok(Self {
            outputs: ask_for(signature, &reports, &mut switches),
            streams_usage: options["include_usage"] == true,
            seed: fields.take("seed")?,
            sampling: fields.0,
            is_chat: false,
            echoes: false,
            is_streamed,
            prompts,
            choices_per_prompt,
            stops,
            switches,
        })
    }

    /// How many requests the model gets.
    pub fn choices(&self) -> usize {
        self.prompts.len() * self.choices_per_prompt
    }

    /// The body of `generate` for one choice.
    pub fn body(&self, signature: &Signature, choice: usize) -> String {
        let mut body = self.sampling.clone();
        // With one seed, the choices of a prompt would all be the same.
        let seed = self.seed.map(|it| it.wrapping_add((choice % self.choices_per_prompt) as i64));
        let name = signature
            .input("seed")
            .or(signature.input("random_seed"))
            .map_or("seed", |it| &it.name);
        body.extend(seed.map(|seed| (name.into(), seed.into())));
        if signature.input(SAMPLING).is_some() {
            let all = json!(body).to_string();
            body.retain(|name, _| signature.input(name).is_some());
            body.insert(SAMPLING.into(), all.into());
        }
        body.extend(self.switches.clone());
        body.insert(
            TEXT_INPUT.into(),
            self.prompts[choice / self.choices_per_prompt].clone().into(),
        );
        Value::Object(body).to_string()
    }
}

/// These would need the server to read or to shape what a model writes.
fn refuse_unsupported(fields: &mut Fields) -> Result<()> {
    for (tools, choice) in [("tools", "tool_choice"), ("functions", "function_call")] {
        if fields.0.get(choice).is_some_and(|it| it == "none") {
            fields.0.remove(tools);
        }
        fields.refuse(tools, &[json!([])])?;
        fields.refuse(choice, &[json!("none"), json!("auto")])?;
    }
    for name in ["audio", "chat_template", "reasoning_effort", "verbosity", "web_search_options"] {
        fields.refuse(name, &[])?;
    }
    for name in ["continue_final_message", "echo", "logprobs"] {
        fields.refuse(name, &[json!(false)])?;
    }
    fields.refuse("top_logprobs", &[json!(0)])?;
    fields.refuse("suffix", &[json!("")])?;
    fields.refuse("modalities", &[json!(["text"])])?;
    fields.refuse("response_format", &[json!({ "type": "text" })])
}

/// The message with its content as one text, which is what templates take.
fn plain_message(mut message: Map<String, Value>) -> Result<Value> {
    let refuse = |problem| Error::of_field("messages", problem);
    message.retain(|_, value| !value.is_null() && *value != json!([]));
    let role = message.get("role").and_then(Value::as_str);
    let role = role.ok_or_else(|| refuse("has a message with no role"))?;
    let calls_tool = ["tool_calls", "function_call"].iter().any(|&it| message.contains_key(it));
    if calls_tool || matches!(role, "tool" | "function") {
        return Err(refuse("has a tool's call or result, and this server supports no tools"));
    }
    if role == "developer" {
        message["role"] = "system".into();
    }
    match message.get("content") {
        Some(Value::String(_)) => {}
        Some(Value::Array(parts)) => {
            let texts = parts.iter().map(|it| it["text"].as_str().filter(|_| it["type"] == "text"));
            let texts = texts.collect::<Option<Vec<_>>>();
            let text = texts.ok_or_else(|| refuse("has content that is not text"))?.join("\n");
            message["content"] = text.into();
        }
        _ => return Err(refuse("has a message with no text as its content")),
    }
    Ok(message.into())
}
