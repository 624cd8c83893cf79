//! Reads the plain data in a binary pickle, and refuses every opcode that could run code.
//!
//! General pickle readers build a tree, so a short file can exhaust the stack by nesting, or the
//! heap by sharing. Here containers lie side by side and refer to each other by index: nothing is
//! copied and nothing recurses.

use crate::trace::allowance::Allowance;

/// The first byte of a pickle of protocol 2 or later.
pub const PROTO: u8 = 0x80;
pub const MAX_BYTES: u64 = 1 << 30;
const MAX_DEPTH: usize = 64;
const MAX_CONTAINERS: usize = 16_000_000;
const MAX_VALUES: usize = 128_000_000;
/// Python stores a container's items in batches of 1,000, so its stack stays far below this.
const MAX_STACK: usize = 1_000_000;
/// How many of a dictionary's keys are searched, so that a shared one costs little each time.
const MAX_KEYS: usize = 64;
/// A container, and the least that the heap spends on its items.
const CONTAINER_BYTES: usize = size_of::<Container>() + 64;

#[derive(Clone, Copy)]
pub enum Value {
    /// `None`, a boolean, a float, or an integer that is no `u64`.
    Other,
    Integer(u64),
    /// Where its bytes start in the file, and how many there are.
    Text(u32, u32),
    /// A list or a tuple.
    List(u32),
    /// Its items are keys and values in turn.
    Dict(u32),
}

struct Container {
    items: Vec<Value>,
    depth: usize,
}

#[derive(Default)]
pub struct Pickle<'a> {
    file: &'a [u8],
    offset: usize,
    containers: Vec<Container>,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
    /// How many values have been stored in containers and in the memo.
    stored: usize,
}

const DAMAGED: &str = "the pickle is damaged";

impl<'a> Pickle<'a> {
    /// Reads a file of at most `MAX_BYTES`, and returns it with its root.
    pub fn read(file: &'a [u8], allowance: &Allowance) -> Result<(Self, Value), String> {
        let mut pickle = Self { file, ..Self::default() };
        loop {
            let offset = pickle.offset;
            match pickle.step() {
                Ok(None) => allowance.check(pickle.host_bytes())?,
                Ok(Some(root)) => return Ok((pickle, root)),
                Err(cause) => return Err(format!("byte {offset}: {cause}")),
            }
        }
    }

    /// How many values it has, if one that is in several places counts for each.
    pub fn values(&self) -> usize {
        self.stored
    }

    /// Roughly what it takes of the host's memory, with its file.
    pub fn host_bytes(&self) -> usize {
        self.file.len() + size_of::<Value>() * self.stored + CONTAINER_BYTES * self.containers.len()
    }

    pub fn list(&self, value: Value) -> Option<&[Value]> {
        let Value::List(index) = value else { return None };
        Some(&self.containers[index as usize].items)
    }

    fn text(&self, value: Value) -> Option<&'a [u8]> {
        let Value::Text(start, length) = value else { return None };
        Some(&self.file[start as usize..][..length as usize])
    }

    pub fn get(&self, dict: Value, key: &str) -> Option<Value> {
        let Value::Dict(index) = dict else { return None };
        let mut pairs = self.containers[index as usize].items.chunks_exact(2).take(MAX_KEYS);
        pairs.find(|pair| self.text(pair[0]) == Some(key.as_bytes())).map(|pair| pair[1])
    }

    pub fn list_of(&self, dict: Value, key: &str) -> Option<&[Value]> {
        self.list(self.get(dict, key)?)
    }

    pub fn text_of(&self, dict: Value, key: &str) -> Option<&'a [u8]> {
        self.text(self.get(dict, key)?)
    }

    pub fn integer_of(&self, dict: Value, key: &str) -> Result<u64, String> {
        match self.get(dict, key) {
            Some(Value::Integer(number)) => Ok(number),
            _ => Err(format!("{key:?} is missing or is not a whole number")),
        }
    }

    /// Reads one opcode, as `pickletools` lists them. Returns the root at the last.
    fn step(&mut self) -> Result<Option<Value>, String> {
        match self.take(1)?[0] {
            b'.' => return Ok(Some(self.top()?)),
            PROTO => self.skip(1)?,
            0x95 => self.skip(8)?, // FRAME
            b'(' => self.marks.push(self.stack.len()),
            0x94 => self.remember(self.memo.len() as u64)?,
            b'q' => self.number(1).and_then(|slot| self.remember(slot))?,
            b'r' => self.number(4).and_then(|slot| self.remember(slot))?,
            b'h' => self.recall(1)?,
            b'j' => self.recall(4)?,
            b']' | b')' => self.open(Value::List, self.stack.len())?,
            b'}' => self.open(Value::Dict, self.stack.len())?,
            b't' | b'l' => self.mark().and_then(|from| self.open(Value::List, from))?,
            opcode @ 0x85..=0x87 => self.open(Value::List, self.last(opcode - 0x84)?)?, // TUPLE1..3
            b'a' => self.extend(self.last(1)?)?,
            b's' => self.extend(self.last(2)?)?,
            b'e' | b'u' => self.mark().and_then(|from| self.extend(from))?,
            opcode => self.scalar(opcode).map(|value| self.stack.push(value))?,
        }
        if self.marks.len() > MAX_DEPTH {
            return Err(too_deep());
        }
        if self.stack.len() > MAX_STACK {
            return Err(format!("more than the limit of {MAX_STACK} values on the pickle's stack"));
        }
        if self.stored > MAX_VALUES || self.containers.len() > MAX_CONTAINERS {
            return Err(format!(
                "more than the limit of {MAX_VALUES} values or {MAX_CONTAINERS} lists and dicts"
            ));
        }
        Ok(None)
    }

    fn scalar(&mut self, opcode: u8) -> Result<Value, String> {
        match opcode {
            b'N' | 0x88 | 0x89 => Ok(Value::Other),
            b'G' => self.skip(8).map(|()| Value::Other),
            b'K' => self.number(1).map(Value::Integer),
            b'M' => self.number(2).map(Value::Integer),
            b'J' => self.take(4).map(signed),
            0x8a => self.number(1).and_then(|length| self.take(length)).map(signed), // LONG1
            0x8c | b'C' | b'U' => self.string(1),
            b'X' | b'B' | b'T' => self.string(4),
            b'c' | b'i' | b'o' | b'b' | b'R' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                Err("the pickle holds Python objects or code, where a snapshot is plain data"
                    .into())
            }
            _ => Err(format!("{DAMAGED}, or is no snapshot: opcode {opcode:#04x}")),
        }
    }

    fn take(&mut self, count: u64) -> Result<&'a [u8], String> {
        let bytes = self.file[self.offset..].get(..count as usize);
        let bytes = bytes.ok_or("the pickle ends early: the file is cut short")?;
        self.offset += bytes.len();
        Ok(bytes)
    }

    fn skip(&mut self, count: u64) -> Result<(), String> {
        self.take(count).map(drop)
    }

    fn number(&mut self, width: u64) -> Result<u64, String> {
        self.take(width).map(little_endian)
    }

    fn string(&mut self, width: u64) -> Result<Value, String> {
        let length = self.number(width)?;
        let start = self.offset as u32;
        self.skip(length).map(|()| Value::Text(start, length as u32))
    }

    fn top(&self) -> Result<Value, String> {
        Ok(self.stack[self.last(1)?])
    }

    /// Where the last `count` values start on the stack.
    fn last(&self, count: u8) -> Result<usize, String> {
        Ok(self.stack.len().checked_sub(count.into()).ok_or(DAMAGED)?)
    }

    fn mark(&mut self) -> Result<usize, String> {
        Ok(self.marks.pop().filter(|&from| from <= self.stack.len()).ok_or(DAMAGED)?)
    }

    fn remember(&mut self, slot: u64) -> Result<(), String> {
        let (slot, value) = (slot as usize, self.top()?);
        if slot >= self.memo.len() {
            // Writers number the slots in order, from 0 or from 1.
            if slot > self.memo.len() + 1 {
                return Err(DAMAGED.into());
            }
            self.stored += slot + 1 - self.memo.len();
            self.memo.resize(slot + 1, Value::Other);
        }
        self.memo[slot] = value;
        Ok(())
    }

    fn recall(&mut self, width: u64) -> Result<(), String> {
        let slot = self.number(width)? as usize;
        self.stack.push(*self.memo.get(slot).ok_or(DAMAGED)?);
        Ok(())
    }

    /// Replaces the stack above `from` with a new container of those values.
    fn open(&mut self, kind: fn(u32) -> Value, from: usize) -> Result<(), String> {
        self.stack.insert(from, kind(self.containers.len() as u32));
        self.containers.push(Container { items: Vec::new(), depth: 1 });
        self.extend(from + 1)
    }

    /// Moves the stack above `from` into the container just below it.
    fn extend(&mut self, from: usize) -> Result<(), String> {
        let Some(&(Value::List(index) | Value::Dict(index))) = self.stack[..from].last() else {
            return Err(DAMAGED.into());
        };
        let depths = self.stack[from..].iter().map(|item| match *item {
            Value::List(index) | Value::Dict(index) => self.containers[index as usize].depth,
            _ => 0,
        });
        let depth = depths.max().unwrap_or(0) + 1;
        if depth > MAX_DEPTH {
            return Err(too_deep());
        }
        self.stored += self.stack.len() - from;
        let container = &mut self.containers[index as usize];
        container.depth = container.depth.max(depth);
        container.items.extend(self.stack.drain(from..));
        Ok(())
    }
}

fn too_deep() -> String {
    format!("the pickle is nested deeper than the limit of {MAX_DEPTH}")
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// Reads a two's complement integer.
fn signed(bytes: &[u8]) -> Value {
    let negative = bytes.last().is_some_and(|&byte| byte >= 0x80);
    if negative || bytes.iter().skip(8).any(|&byte| byte != 0) {
        return Value::Other;
    }
    Value::Integer(little_endian(bytes))
}
