//! JSON as Triton and Python write it: with `NaN` and `Infinity`, which `serde_json` refuses.
//!
//! The reader builds no tree, so that a tensor's elements take no memory until its description
//! has been checked.

use std::borrow::Cow;

use lexical_parse_float::{FromLexicalWithOptions, Options, format, options};
use serde::Serialize;

use crate::{Failure, Origin, Parameter, Parameters, Result, invalid};

/// A position in a document. A copy can read the same value again.
#[derive(Clone, Copy, Debug)]
pub struct Reader<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
    deepest: usize,
}

pub enum Scalar<'a> {
    Null,
    Bool(bool),
    Number(&'a str),
    Text(Cow<'a, str>),
}

impl<'a> Reader<'a> {
    /// Reads a document that is one object, in which arrays and objects nest at most `deepest`.
    pub fn document(
        bytes: &'a [u8],
        deepest: usize,
        member: impl FnMut(&str, &mut Self) -> Result<()>,
    ) -> Result<()> {
        let text = str::from_utf8(bytes)
            .map_err(|error| invalid!("failed to parse the request JSON buffer: {error}"))?;
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let mut reader = Self { text, at: 0, depth: 0, deepest };
        reader.object(member)?;
        reader.peek().map_or(Ok(()), |_| Err(reader.expected("the end")))
    }

    /// The first byte of the next token.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            match self.text.as_bytes().get(self.at) {
                Some(b' ' | b'\t' | b'\n' | b'\r') => self.at += 1,
                other => return other.copied(),
            }
        }
    }

    /// The bytes from here to the document's end.
    pub fn remaining(&self) -> usize {
        self.text.len() - self.at
    }

    #[inline]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    #[cold]
    fn expected(&self, what: &str) -> Failure {
        let found: String = self.text[self.at..].chars().take(16).collect();
        let found = if found.is_empty() { "the end".into() } else { format!("`{found}`") };
        invalid!(
            "failed to parse the request JSON buffer: expected {what} at byte {}, found {found}",
            self.at
        )
    }

    fn sequence(
        &mut self,
        [open, close]: [u8; 2],
        what: &str,
        mut item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if !self.eat(open) {
            return Err(self.expected(what));
        }
        if self.depth == self.deepest {
            return Err(invalid!("JSON nesting depth exceeds the limit of {}", self.deepest));
        }
        self.depth += 1;
        if !self.eat(close) {
            item(self)?;
            while self.eat(b',') {
                item(self)?;
            }
            if !self.eat(close) {
                return Err(self.expected(&format!("`,` or `{}`", char::from(close))));
            }
        }
        self.depth -= 1;
        Ok(())
    }

    /// `item` reads or skips each element.
    pub fn array(&mut self, item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.sequence(*b"[]", "an array", item)
    }

    /// `member` reads or skips each value.
    pub fn object(&mut self, mut member: impl FnMut(&str, &mut Self) -> Result<()>) -> Result<()> {
        self.sequence(*b"{}", "an object", |reader| {
            let key = reader.string()?;
            if reader.eat(b':') { member(&key, reader) } else { Err(reader.expected("`:`")) }
        })
    }

    pub fn string(&mut self) -> Result<Cow<'a, str>> {
        if self.peek() != Some(b'"') {
            return Err(self.expected("a string"));
        }
        let (mut end, mut plain) = (self.at + 1, true);
        loop {
            match self.text.as_bytes().get(end) {
                Some(b'"') => break,
                Some(b'\\') => (end, plain) = (end + 2, false),
                Some(&byte) => (end, plain) = (end + 1, plain && byte >= b' '),
                None => return Err(self.expected("a string that ends")),
            }
        }
        let text = if plain {
            Cow::Borrowed(&self.text[self.at + 1..end])
        } else {
            let unescaped = serde_json::from_str(&self.text[self.at..=end]);
            Cow::Owned(unescaped.map_err(|error| self.expected(&format!("a string ({error})")))?)
        };
        self.at = end + 1;
        Ok(text)
    }

    #[inline(always)]
    pub fn scalar(&mut self) -> Result<Scalar<'a>> {
        self.peek();
        let rest = &self.text[self.at..];
        if let Some(len) = number_len(rest.as_bytes())
            && !rest.as_bytes().get(len).is_some_and(in_word)
        {
            self.at += len;
            return Ok(Scalar::Number(&rest[..len]));
        }
        self.other_scalar()
    }

    fn other_scalar(&mut self) -> Result<Scalar<'a>> {
        if self.peek() == Some(b'"') {
            return self.string().map(Scalar::Text);
        }
        let rest = &self.text[self.at..];
        let word = &rest[..rest.bytes().take_while(in_word).count()];
        let scalar = match word {
            "null" => Scalar::Null,
            "true" => Scalar::Bool(true),
            "false" => Scalar::Bool(false),
            "NaN" | "Inf" | "Infinity" | "-NaN" | "-Inf" | "-Infinity" => Scalar::Number(word),
            _ => return Err(self.expected("a number, a string, true or false")),
        };
        self.at += word.len();
        Ok(scalar)
    }

    /// Reads a finite number in one pass. If the next value is anything else, it stays unread.
    #[inline(always)]
    pub fn finite_f32(&mut self) -> Option<f32> {
        const OPTIONS: Options = options::JSON;
        self.peek();
        let rest = &self.text.as_bytes()[self.at..];
        let (value, len) =
            f32::from_lexical_partial_with_options::<{ format::JSON }>(rest, &OPTIONS).ok()?;
        (value.is_finite() && !rest.get(len).is_some_and(in_word)).then(|| {
            self.at += len;
            value
        })
    }

    pub fn integer(&mut self) -> Result<i64> {
        let before = (self.peek(), *self).1;
        let number = if let Scalar::Number(text) = self.scalar()? { text } else { "" };
        number.parse().map_err(|_| before.expected("a 64-bit integer"))
    }

    pub fn parameter(&mut self, name: &str) -> Result<Parameter> {
        let nested = matches!(self.peek(), Some(b'[' | b'{'));
        let value = match if nested { Scalar::Null } else { self.scalar()? } {
            Scalar::Null => None,
            Scalar::Bool(value) => Some(Parameter::Bool(value)),
            Scalar::Text(text) => Some(Parameter::Text(text.into())),
            Scalar::Number(text) => (text.parse().map(Parameter::Int).ok())
                .or_else(|| text.parse().map(Parameter::UInt).ok())
                .or_else(|| text.parse().map(Parameter::Float).ok()),
        };
        value.ok_or_else(|| {
            invalid!("parameter '{name}' has invalid type: it must be a number, a bool or a string")
        })
    }

    /// An object of parameters. Generated clients write `null` for none.
    pub fn parameters(
        &mut self,
        mut each: impl FnMut(&str, Parameter) -> Result<()>,
    ) -> Result<()> {
        if self.skip_null()? {
            return Ok(());
        }
        self.object(|name, reader| each(name, reader.parameter(name)?))
    }

    pub fn skip_null(&mut self) -> Result<bool> {
        Ok(self.peek() == Some(b'n') && matches!(self.scalar()?, Scalar::Null))
    }

    /// The text of a value, once its syntax is checked.
    pub fn raw(&mut self) -> Result<&'a str> {
        self.peek();
        let start = self.at;
        self.skip().map(|()| &self.text[start..self.at])
    }

    /// Passes over a value that will be read later. A flat array of numbers is not checked now.
    pub fn skip_unchecked(&mut self) -> Result<()> {
        if self.peek() == Some(b'[') {
            let inside = &self.text.as_bytes()[self.at + 1..];
            if let Some(len) =
                memchr::memchr3(b'[', b']', b'"', inside).filter(|&it| inside[it] == b']')
            {
                self.at += len + 2;
                return Ok(());
            }
        }
        self.skip()
    }

    /// Passes over a value, checking its syntax.
    pub fn skip(&mut self) -> Result<()> {
        match self.peek() {
            Some(b'[') => self.array(Self::skip),
            Some(b'{') => self.object(|_, reader| reader.skip()),
            _ => self.scalar().map(drop),
        }
    }
}

fn in_word(byte: &u8) -> bool {
    matches!(byte, b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'+' | b'-' | b'.')
}

/// The length of the number that `bytes` start with.
#[inline(always)]
fn number_len(bytes: &[u8]) -> Option<usize> {
    let digits = |from: usize| {
        let mut end = from;
        // Eight at a time, since a float has about seventeen. The flags are the bytes' top bits.
        while let Some(word) = bytes.get(end..).and_then(<[u8]>::first_chunk) {
            let values = u64::from_le_bytes(*word) ^ 0x3030_3030_3030_3030;
            let others =
                (values.wrapping_add(0x7676_7676_7676_7676) | values) & 0x8080_8080_8080_8080;
            end += others.trailing_zeros() as usize / 8;
            if others != 0 {
                return (end > from).then_some(end);
            }
        }
        end += bytes[end..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        (end > from).then_some(end)
    };
    let mut end = usize::from(bytes.first() == Some(&b'-'));
    end = if bytes.get(end) == Some(&b'0') { end + 1 } else { digits(end)? };
    if bytes.get(end) == Some(&b'.') {
        end = digits(end + 1)?;
    }
    if let Some(b'e' | b'E') = bytes.get(end) {
        end = digits(end + 1 + usize::from(matches!(bytes.get(end + 1), Some(b'+' | b'-'))))?;
    }
    Some(end)
}

/// Writes compact JSON, and puts in the commas.
pub struct Writer(pub Vec<u8>);

impl Default for Writer {
    fn default() -> Self {
        Self(Vec::with_capacity(256))
    }
}

impl Writer {
    #[inline]
    fn separate(&mut self) {
        if !matches!(self.0.last(), None | Some(b'{' | b'[' | b':' | b' ')) {
            self.0.push(b',');
        }
    }

    pub fn open(&mut self, bracket: u8) {
        self.separate();
        self.0.push(bracket);
    }

    pub fn close(&mut self, bracket: u8) {
        self.0.push(bracket);
    }

    pub fn key(&mut self, key: &str) -> &mut Self {
        self.value(key);
        self.0.push(b':');
        self
    }

    pub fn value(&mut self, value: impl Serialize) {
        self.separate();
        serde_json::to_writer(&mut self.0, &value).expect("plain values serialise into memory");
    }

    #[inline]
    pub fn float(&mut self, value: f64) {
        let mut digits = zmij::Buffer::new();
        let word = match value {
            _ if value.is_finite() => digits.format_finite(value),
            f64::INFINITY => "Infinity",
            f64::NEG_INFINITY => "-Infinity",
            _ => "NaN",
        };
        self.separate();
        self.0.extend_from_slice(word.as_bytes());
    }

    pub fn parameter(&mut self, value: &Parameter) {
        match value {
            Parameter::Bool(value) => self.value(value),
            Parameter::Int(value) => self.value(value),
            Parameter::UInt(value) => self.value(value),
            Parameter::Float(value) => self.float(*value),
            Parameter::Text(value) => self.value(value),
            Parameter::Json(json) => {
                self.separate();
                self.0.extend_from_slice(json.as_bytes());
            }
        }
    }

    pub fn parameters(&mut self, parameters: &Parameters) {
        self.open(b'{');
        for (name, value) in parameters {
            self.key(name).parameter(value);
        }
        self.close(b'}');
    }

    /// Opens a response's object.
    pub fn begin_response(&mut self, origin: Origin, parameters: &Parameters) {
        self.open(b'{');
        if !origin.request_id.is_empty() {
            self.key("id").value(origin.request_id);
        }
        self.key("model_name").value(origin.model);
        self.key("model_version").value(origin.version);
        if !parameters.is_empty() {
            self.key("parameters").parameters(parameters);
        }
    }

    pub fn into_string(self) -> String {
        String::from_utf8(self.0).expect("only text was written")
    }
}
