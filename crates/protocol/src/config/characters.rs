//! Characters that a word processor, a web page or a template leaves in a config.
//!
//! The parser would call each an invalid token, and most look like the right one or like nothing.

use super::Remark;
use super::text::{is_in_word, pieces};

const QUOTES: [char; 8] = ['‘', '’', '“', '”', '„', '«', '»', '`'];
const DASHES: [char; 6] = ['\u{2010}', '\u{2011}', '\u{2012}', '–', '—', '−'];
const INVISIBLE: [char; 6] = ['\u{ad}', '\u{200b}', '\u{200e}', '\u{200f}', '\u{2060}', '\u{feff}'];
const PUNCTUATION: &str = ".{}[]<>,:;/+";

/// Refuses the first character that has no place where it is.
pub fn check(text: &str) -> Result<(), Remark> {
    let mut field = "";
    for (line, number) in text.lines().zip(1..) {
        let mut start = 0;
        for piece in pieces(line) {
            if let Some(offset) = find_stray(piece, &line[start..], field) {
                return Err(Remark { line: Some(number), cause: describe(line, start + offset) });
            }
            if piece.starts_with(is_in_word) {
                field = piece;
            }
            start += piece.len();
        }
    }
    Ok(())
}

/// `rest` is the line from `piece` on, and `field` the word before it.
fn find_stray(piece: &str, rest: &str, field: &str) -> Option<usize> {
    match piece.chars().next()? {
        '#' => None,
        quote @ ('"' | '\'') => {
            let is_closed = piece.len() > 1 && piece.ends_with(quote);
            // A parameter may be any text. In a name, no client would ever match these.
            let is_name = field != "string_value";
            let stray = piece.find(|letter| {
                matches!(letter, char::REPLACEMENT_CHARACTER | '\0')
                    || !is_closed && QUOTES.contains(&letter)
                    || is_name && INVISIBLE.contains(&letter)
            });
            stray.or_else(|| piece.find("${").filter(|_| is_name))
        }
        '{' => (rest.starts_with("{{") || rest.starts_with("{%")).then_some(0),
        it if is_in_word(it) || it.is_whitespace() || PUNCTUATION.contains(it) => None,
        _ => Some(0),
    }
}

fn describe(line: &str, at: usize) -> String {
    let letter = line[at..].chars().next().unwrap_or_default();
    let (column, code) = (1 + line[..at].chars().count(), u32::from(letter));
    let what = match letter {
        char::REPLACEMENT_CHARACTER | '\0' => "this is not UTF-8; save the file as that".into(),
        '$' | '{' => "this is a template whose placeholder has not been filled in".into(),
        it if QUOTES.contains(&it) => format!("U+{code:04X} ({it}) is no quote here; use \""),
        it if DASHES.contains(&it) => format!("U+{code:04X} ({it}) is no minus sign here; use -"),
        it if INVISIBLE.contains(&it) => format!("U+{code:04X} is invisible; delete it"),
        it => format!("U+{code:04X} ({}) is not allowed here", it.escape_debug()),
    };
    format!("{what} (column {column} of `{}`)", excerpt(line))
}

/// A line for a message. A file that is no config may have very long ones.
pub fn excerpt(line: &str) -> &str {
    let line = line.trim();
    &line[..line.floor_char_boundary(200)]
}
