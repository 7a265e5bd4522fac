//! TOML in which keys have any case and `_` for `-`, and any value may be quoted.

use std::{fmt::Display, mem, ops::Range};

use serde::{Deserialize, Deserializer, de};
use toml::{
    Value,
    de::{DeTable, DeValue},
};

/// Reads a document, whose keys reach `T` in lower case and with hyphens. An error starts with its line.
pub fn parse<T: de::DeserializeOwned>(text: &str) -> Result<T, String> {
    let mut table = DeTable::parse(text).map_err(|error| {
        let span = error.span().unwrap_or_default();
        let line = text.trim_start_matches('\u{feff}').lines().nth(lines_before(text, &span)).unwrap_or_default();
        let hint = name_lookalike(line).or_else(|| suggest_quotes(line));
        at_line(text, span, hint.as_deref().unwrap_or(error.message()))
    })?;
    normalise_keys(text, table.get_mut())?;
    T::deserialize(toml::Deserializer::from(table))
        .map_err(|error| at_line(text, error.span().unwrap_or_default(), error.message()))
}

/// Says "line 3: `reason`" of a span of `text`.
pub fn at_line(text: &str, span: Range<usize>, reason: impl Display) -> String {
    format!("line {}: {reason}", lines_before(text, &span) + 1)
}

fn lines_before(text: &str, span: &Range<usize>) -> usize {
    text.bytes().take(span.start).filter(|&byte| byte == b'\n').count()
}

/// A string, number or boolean as text, so that quotes make no difference.
#[derive(Debug)]
pub struct Scalar(pub String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match Value::deserialize(input)? {
            Value::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => Err(de::Error::custom(NOT_UTF8)),
            Value::String(text) => Ok(Scalar(text.trim().to_owned())),
            Value::Array(_) => Err(de::Error::custom("expected one value, and not a list")),
            Value::Table(_) => Err(de::Error::custom("expected `key = value`, and not a section or table")),
            other => Ok(Scalar(other.to_string())),
        }
    }
}

const NOT_UTF8: &str = "it has a byte that is not UTF-8: save the file as UTF-8";

/// The parser bounds the depth.
fn normalise_keys(text: &str, table: &mut DeTable) -> Result<(), String> {
    fn descend(text: &str, value: &mut DeValue) -> Result<(), String> {
        match value {
            DeValue::Table(table) => normalise_keys(text, table),
            DeValue::Array(items) => items.iter_mut().try_for_each(|item| descend(text, item.get_mut())),
            _ => Ok(()),
        }
    }
    for (mut key, mut value) in mem::take(table) {
        descend(text, value.get_mut())?;
        *key.get_mut() = key.get_ref().to_lowercase().replace('_', "-").into();
        if table.contains_key(&key) {
            return Err(at_line(text, key.span(), format_args!("{:?} is given twice", key.get_ref())));
        }
        table.insert(key, value);
    }
    Ok(())
}

/// For what a word processor or a web page puts in place of a space, a quote or a hyphen.
fn name_lookalike(line: &str) -> Option<String> {
    let unquoted = line.split(['"', '\'']).step_by(2).flat_map(str::chars);
    let letter = unquoted.take_while(|&letter| letter != '#').find(|l| !l.is_ascii() && !l.is_alphanumeric())?;
    Some(match letter {
        char::REPLACEMENT_CHARACTER => NOT_UTF8.to_owned(),
        _ => format!("TOML has no use for {letter:?} (U+{:04X}): type a plain space, quote or hyphen", letter as u32),
    })
}

/// For a line such as `early-budget = 512M`, which the parser takes for a bad number.
fn suggest_quotes(line: &str) -> Option<String> {
    let (key, value) = line.split('#').next()?.split_once('=')?;
    let quoted = format!("{} = \"{}\"", key.trim(), value.trim());
    let is_bare = !value.trim().is_empty() && !value.contains(['\'', '[', '{', ',', ';']);
    (is_bare && DeTable::parse(line).is_err() && DeTable::parse(&quoted).is_ok())
        .then(|| format!("this value needs quotes: {quoted}"))
}
