//! JSON Lines. Only the wanted values are kept, and numbers stay text, so that times are exact.

use std::fmt;
use std::ops::Range;

use serde::Deserializer;
use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::fields::{Fields, Record, Wanted, fold, same_name};

pub struct Jsonl {
    root: Node,
    /// The current line's value for each wanted name: those of the time, the key, then the cost.
    values: Vec<String>,
    places: [Range<usize>; 3],
}

/// A name that is wanted, or that leads to one.
#[derive(Default)]
struct Node {
    name: String,
    /// Where in `values` its value goes.
    places: Vec<usize>,
    children: Vec<Node>,
    /// The children's [`filter_bit`]s, which rule out most of a line's names at a glance.
    filter: u128,
}

impl Node {
    /// `a.b` is both a name with a dot in it and `b` inside `a`.
    fn insert(&mut self, path: &str, place: usize) {
        self.child(path).places.push(place);
        if let Some((outer, inner)) = path.split_once('.') {
            self.child(outer).insert(inner, place);
        }
    }

    fn child(&mut self, name: &str) -> &mut Self {
        let index = self.position(name).unwrap_or_else(|| {
            self.filter |= filter_bit(name);
            self.children.push(Self { name: name.into(), ..Self::default() });
            self.children.len() - 1
        });
        &mut self.children[index]
    }

    fn position(&self, name: &str) -> Option<usize> {
        (self.filter & filter_bit(name) != 0).then_some(())?;
        self.children.iter().position(|child| same_name(child.name.as_bytes(), name.as_bytes()))
    }
}

/// The same for names that are the same.
fn filter_bit(name: &str) -> u128 {
    let first = name.bytes().next().map_or(0, fold);
    1 << ((usize::from(first) + 19 * name.len()) % 128)
}

impl Jsonl {
    pub fn new(fields: &Fields) -> Self {
        let (mut root, mut values) = (Node::default(), Vec::new());
        let places = [&fields.time, &fields.key, &fields.cost].map(|wanted| {
            let start = values.len();
            for name in &wanted.names {
                root.insert(name, values.len());
                values.push(String::new());
            }
            start..values.len()
        });
        Self { root, values, places }
    }

    pub fn recognises(line: &[u8]) -> bool {
        let line = object(line);
        line.starts_with(b"{") && line.ends_with(b"}")
    }

    pub fn read(&mut self, line: &[u8], fields: &Fields) -> Result<Record<'_>, String> {
        let line = object(line);
        if !line.starts_with(b"{") {
            return Err("it is not a JSON object".into());
        }
        self.values.iter_mut().for_each(String::clear);
        // Checking is several times faster than the lossy conversion.
        let line = str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Into::into);
        let mut json = serde_json::Deserializer::from_str(&line);
        json.deserialize_map(Picker { node: &self.root, values: &mut self.values })
            .and_then(|()| json.end())
            .map_err(|error| {
                format!("it is not valid JSON: {}", error.to_string().replace("line 1 ", ""))
            })?;

        let best = |wanted: &Wanted, places: &Range<usize>| {
            let mut values = self.values[places.clone()].iter().map(String::as_bytes).enumerate();
            match values.find(|(_, value)| !value.is_empty()) {
                None if wanted.is_required => Err(wanted.missing("field")),
                found => Ok(found.unwrap_or_default()),
            }
        };
        let [time, key, cost] = &self.places;
        let ((_, time), (rank, key)) = (best(&fields.time, time)?, best(&fields.key, key)?);
        Ok(Record { time, key, key_kind: fields.key_kind(rank), cost: best(&fields.cost, cost)?.1 })
    }
}

/// Without the comma that follows an object in an array with one to a line.
fn object(line: &[u8]) -> &[u8] {
    let line = line.trim_ascii();
    line.strip_suffix(b",").unwrap_or(line)
}

/// Copies what `node` wants out of one JSON value.
struct Picker<'a> {
    node: &'a Node,
    values: &'a mut [String],
}

impl Picker<'_> {
    fn keep(self, text: &str) {
        self.node.places.iter().for_each(|&place| text.clone_into(&mut self.values[place]));
    }
}

impl<'de> DeserializeSeed<'de> for Picker<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        if !self.node.children.is_empty() {
            return json.deserialize_any(self);
        }
        let raw: &RawValue = serde::Deserialize::deserialize(json)?;
        let text = raw.get();
        match text.as_bytes() {
            [b'"', inner @ .., b'"'] if !inner.contains(&b'\\') => {
                self.keep(&text[1..=inner.len()])
            }
            [b'"', ..] => raw.deserialize_any(self).map_err(D::Error::custom)?,
            // Caddy logs each header as a list.
            [b'[', ..] => {
                let items: Vec<&RawValue> = serde_json::from_str(text).map_err(D::Error::custom)?;
                if let Some(first) = items.first().filter(|first| !first.get().starts_with('[')) {
                    self.deserialize(*first).map_err(D::Error::custom)?;
                }
            }
            [b'{', ..] | b"null" => {}
            _ => self.keep(text),
        }
        Ok(())
    }
}

/// Takes any type, since `request` is an object for Caddy, text for nginx and who knows what else.
impl<'de> Visitor<'de> for Picker<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(child) = map.next_key_seed(ChildOf(self.node))? {
            match child {
                Some(node) => map.next_value_seed(Picker { node, values: self.values })?,
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.keep(text);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<(), A::Error> {
        IgnoredAny.visit_seq(items).map(drop)
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }
}

/// Looks an object's key up without copying it.
struct ChildOf<'a>(&'a Node);

impl<'de, 'a> DeserializeSeed<'de> for ChildOf<'a> {
    type Value = Option<&'a Node>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_str(self)
    }
}

impl<'a> Visitor<'_> for ChildOf<'a> {
    type Value = Option<&'a Node>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a field's name")
    }

    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        Ok(self.0.position(name).map(|index| &self.0.children[index]))
    }
}
