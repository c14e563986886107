//! From a model's responses to the answer of a completion, whole or as events.

use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    Completion, FINISH_REASON, INPUT_TOKENS, OUTPUT_TOKENS, TEXT_OUTPUT, event, output, parameter,
    token_count,
};
use crate::{Code, DataType, Parameter, Response, Result, strings};

/// What the choices of one request have said so far.
pub struct Transcript {
    request: Completion,
    /// The members that every chunk has.
    head: Value,
    choices: Vec<Choice>,
}

#[derive(Default)]
struct Choice {
    /// What the client has yet to get.
    text: String,
    /// The end of the output, if it may be the start of a stop sequence.
    held: String,
    /// The start of a character whose rest is in a later response.
    undecoded: Vec<u8>,
    has_begun: bool,
    has_ended: bool,
    finish_reason: Option<String>,
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
}

impl Transcript {
    /// `created` is in seconds since 1970.
    pub fn new(request: Completion, model: &str, id: u128, created: u64) -> Self {
        let (prefix, object) = match (request.is_chat, request.is_streamed) {
            (true, true) => ("chatcmpl", "chat.completion.chunk"),
            (true, false) => ("chatcmpl", "chat.completion"),
            (false, _) => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{id:032x}");
        let head = json!({ "id": id, "object": object, "created": created, "model": model });
        let choice = |index: usize| {
            let prompt = &request.prompts[index / request.choices_per_prompt];
            Choice {
                text: if request.echoes { prompt.clone() } else { String::new() },
                ..<_>::default()
            }
        };
        Self { choices: (0..request.choices()).map(choice).collect(), request, head }
    }

    /// Takes in a response of one choice, if there is one. Returns whether that choice has ended:
    /// the response was its `last`, or had a stop sequence.
    pub fn add(
        &mut self,
        index: usize,
        response: Option<&Response<Bytes>>,
        last: bool,
    ) -> Result<bool> {
        let choice = &mut self.choices[index];
        if let Some(response) = response {
            choice.undecoded.extend(text(response, TEXT_OUTPUT)?.unwrap_or_default());
            choice.note_reports(response)?;
        }
        choice.decode(last);
        let stops = &self.request.stops;
        let stop = stops.iter().filter_map(|stop| choice.held.find(stop)).min();
        let certain = match stop {
            Some(at) => at,
            None if last => choice.held.len(),
            None => choice.held.len() - longest_start(&choice.held, stops),
        };
        choice.text.extend(choice.held.drain(..certain));
        if stop.is_some() {
            // A model that is cut short may not have counted its tokens yet.
            choice.output_tokens = choice.output_tokens.filter(|_| last);
            choice.finish_reason = Some("stop".into());
        }
        choice.has_ended = last || stop.is_some();
        Ok(choice.has_ended)
    }

    /// The events for what is new in one choice, and those that end the stream if it was the last.
    pub fn events(&mut self, index: usize) -> String {
        let (choice, mut events) = (&mut self.choices[index], String::new());
        if choice.text.is_empty() && !choice.has_ended {
            return events;
        }
        let reason = choice.finish_reason.as_ref().filter(|_| choice.has_ended);
        let mut entry = json!({ "index": index, "logprobs": null, "finish_reason": reason });
        let (text, has_begun) = (std::mem::take(&mut choice.text), choice.has_begun);
        choice.has_begun = true;
        match self.request.is_chat {
            true if has_begun => entry["delta"] = json!({ "content": text }),
            true => entry["delta"] = json!({ "role": "assistant", "content": text }),
            false => entry["text"] = text.into(),
        }
        events += &event(&self.body(vec![entry], None));
        if self.choices.iter().all(|it| it.has_ended) {
            if let Some(usage) = self.usage().filter(|_| self.request.streams_usage) {
                events += &event(&self.body(Vec::new(), Some(usage)));
            }
            events += "data: [DONE]\n\n";
        }
        events
    }

    /// How much text waits for the client.
    pub fn buffered(&self) -> usize {
        self.choices.iter().map(|choice| choice.text.len()).sum()
    }

    /// The whole answer, once every choice has ended.
    pub fn finish(self) -> String {
        let entry = |(index, Choice { text, finish_reason, .. }): (usize, &Choice)| {
            let mut entry =
                json!({ "index": index, "logprobs": null, "finish_reason": finish_reason });
            match self.request.is_chat {
                true => entry["message"] = json!({ "role": "assistant", "content": text }),
                false => entry["text"] = json!(text),
            }
            entry
        };
        self.body(self.choices.iter().enumerate().map(entry).collect(), self.usage()).to_string()
    }

    fn body(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let mut body = self.head.clone();
        body["choices"] = choices.into();
        if let Some(usage) = usage {
            body["usage"] = usage;
        }
        body
    }

    /// `None` unless the model counted for every choice. Each prompt counts once.
    fn usage(&self) -> Option<Value> {
        let mut prompts = self.choices.iter().step_by(self.request.choices_per_prompt);
        let input = prompts.try_fold(0u64, |sum, it| sum.checked_add(it.input_tokens?))?;
        let output =
            self.choices.iter().try_fold(0u64, |sum, it| sum.checked_add(it.output_tokens?))?;
        let total = input.checked_add(output)?;
        Some(json!({ "prompt_tokens": input, "completion_tokens": output, "total_tokens": total }))
    }
}

impl Choice {
    /// Each response repeats the size of the prompt, and counts only its own output.
    fn note_reports(&mut self, response: &Response<Bytes>) -> Result<()> {
        self.input_tokens = self.input_tokens.or(token_count(response, INPUT_TOKENS));
        if let Some(count) = token_count(response, OUTPUT_TOKENS) {
            self.output_tokens = Some(count.saturating_add(self.output_tokens.unwrap_or(0)));
        }
        let reason = match (text(response, FINISH_REASON)?, parameter(response, FINISH_REASON)) {
            (Some(reason), _) => String::from_utf8_lossy(reason),
            (None, Some(Parameter::Text(reason))) => reason.into(),
            _ => return Ok(()),
        };
        // This is what Python's `None` becomes in a tensor.
        if !matches!(&*reason, "" | "None") {
            self.finish_reason = Some(reason.into());
        }
        Ok(())
    }

    /// Moves the whole characters from `undecoded` to `held`, or all of it at the end.
    fn decode(&mut self, is_end: bool) {
        let tail = self.undecoded.utf8_chunks().last().map_or(&[][..], |it| it.invalid());
        let is_cut = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.undecoded.len() - if is_cut && !is_end { tail.len() } else { 0 };
        self.held += &String::from_utf8_lossy(self.undecoded.drain(..whole).as_slice());
    }
}

/// The length of the longest end of `text` that one of `stops` starts with.
fn longest_start(text: &str, stops: &[String]) -> usize {
    let of = |stop: &String| {
        let mut starts = stop.char_indices().rev().map(|(len, _)| &stop[..len]);
        starts.find(|start| text.ends_with(start)).map(str::len)
    };
    stops.iter().filter_map(of).max().unwrap_or(0)
}

/// The one string of an output, if the response has any.
fn text<'a>(response: &'a Response<Bytes>, name: &str) -> Result<Option<&'a [u8]>> {
    match output(response, name) {
        None => Ok(None),
        Some(it) if it.datatype == DataType::Bytes && it.count() <= 1 => {
            strings(name, &it.data).next().transpose()
        }
        Some(it) => Err(Code::Internal.because(format_args!(
            "the model's {name} must be one string, and is {} of {}",
            it.count(),
            it.datatype
        ))),
    }
}
