//! JSON objects. Only the wanted values are kept, and numbers stay text, so that times are exact.

use std::fmt;

use serde::Deserializer;
use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::escape::shortened;
use crate::input::fields::{COSTS, Fields, KEY, ROLES, Record, Value, fold, same_name};
use crate::input::flaws::{Clue, Fault};

/// For how many lines the fields are listed when one is missing, since that is slow.
const LINES_LISTED: u32 = 1000;
const BUCKETS: usize = 256;

pub struct Jsonl {
    root: Node,
    /// By role.
    values: [Best; ROLES],
    lines_listed: u32,
}

/// The value under the best name that the current line has shown so far.
#[derive(Default)]
struct Best {
    text: String,
    rank: usize,
}

/// A name that is wanted, or that leads to one.
#[derive(Default)]
struct Node {
    name: String,
    /// Each role that it is wanted for, and its rank there.
    places: Vec<(usize, usize)>,
    children: Vec<Node>,
    /// The children by their names' [`bucket`], which rules out most names without comparing them.
    buckets: Vec<Vec<usize>>,
}

impl Node {
    /// `a.b` is both a name with a dot in it and `b` inside `a`.
    fn insert(&mut self, path: &str, place: (usize, usize)) {
        self.child(path).places.push(place);
        if let Some((outer, inner)) = path.split_once('.') {
            self.child(outer).insert(inner, place);
        }
    }

    fn child(&mut self, name: &str) -> &mut Self {
        let index = self.position(name).unwrap_or_else(|| {
            self.buckets.resize(BUCKETS, Vec::new());
            self.buckets[bucket(name)].push(self.children.len());
            self.children.push(Self { name: name.into(), ..Self::default() });
            self.children.len() - 1
        });
        &mut self.children[index]
    }

    fn position(&self, name: &str) -> Option<usize> {
        let mut indices = self.buckets.get(bucket(name))?.iter().copied();
        indices.find(|&index| same_name(self.children[index].name.as_bytes(), name.as_bytes()))
    }
}

/// The same for names that are the same.
fn bucket(name: &str) -> usize {
    let first = name.bytes().next().map_or(0, fold);
    (usize::from(first) + 19 * name.len()) % BUCKETS
}

impl Jsonl {
    pub fn new(fields: &Fields) -> Self {
        let mut root = Node::default();
        for (role, wanted) in fields.wanted.iter().enumerate() {
            for (rank, name) in wanted.names.iter().enumerate() {
                root.insert(name, (role, rank));
            }
        }
        Self { root, values: Default::default(), lines_listed: 0 }
    }

    pub fn recognises(line: &[u8]) -> bool {
        let line = object(line);
        line.starts_with(b"{") && line.ends_with(b"}")
    }

    pub fn read(&mut self, line: &[u8], fields: &Fields) -> Result<Record<'_>, Fault> {
        let line = object(line);
        if !line.starts_with(b"{") {
            return Err(Fault::broken("it is not a JSON object"));
        }
        self.values.iter_mut().for_each(|best| best.text.clear());
        // Checking is several times faster than the lossy conversion.
        let line = str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Into::into);
        let mut json = serde_json::Deserializer::from_str(&line);
        json.deserialize_map(Picker { node: &self.root, values: &mut self.values })
            .and_then(|()| json.end())
            .map_err(|error| {
                let error = error.to_string().replace("line 1 ", "");
                Fault::broken(format!("it is not valid JSON: {error}"))
            })?;

        let mut record = self.values.each_ref().map(|best| match best.text.as_bytes() {
            [] => Value::default(),
            text => Value { text, rank: best.rank },
        });
        let lacks = |record: &Record<'_>, role: usize| {
            record[role].text.is_empty() && fields.wanted[role].is_required
        };
        // Google Cloud leaves out a size of zero.
        for role in COSTS {
            if lacks(&record, role)
                && !record[KEY].text.is_empty()
                && fields.name(KEY, &record).starts_with("httpRequest.")
                && fields.wanted[role].names.iter().any(|name| name == "httpRequest.responseSize")
            {
                record[role].text = b"0";
            }
        }
        if (0..ROLES).any(|role| lacks(&record, role)) {
            let mut present = Vec::new();
            if self.lines_listed < LINES_LISTED {
                self.lines_listed += 1;
                list_names("", &serde_json::from_str(&line).unwrap_or_default(), &mut present);
            }
            let missing = fields.missing(|role| !lacks(&record, role), "field", &present);
            return Err(Fault::Skip(Clue::Missing(present.len()), format!("it has {missing}")));
        }
        Ok(record)
    }
}

/// Adds the dotted name of each field in `value` that holds something.
fn list_names(name: &str, value: &serde_json::Value, names: &mut Vec<String>) {
    if let Some(object) = value.as_object() {
        for (inner, value) in object {
            // Cut short, since every name inside repeats it.
            let dot = if name.is_empty() { "" } else { "." };
            list_names(&shortened(&format!("{name}{dot}{inner}"), 100), value, names);
        }
    } else if !value.is_null() && value != "" {
        names.push(name.into());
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
    values: &'a mut [Best; ROLES],
}

impl Picker<'_> {
    fn keep(self, text: &str) {
        for &(role, rank) in &self.node.places {
            let best = &mut self.values[role];
            if !text.is_empty() && (best.text.is_empty() || rank <= best.rank) {
                text.clone_into(&mut best.text);
                best.rank = rank;
            }
        }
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
