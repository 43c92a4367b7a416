//! The part of Python's pickle format that a state dict uses, read as plain data: a call is recorded and never
//! made. Existing crates return whole tensors and hide their offsets, but a rank must read only its own shard.
//!
//! Objects lie in one list and refer to each other by index, so no input can nest or multiply them.

use std::collections::HashMap;
use std::io::Read;
use std::ops::Index;

use anyhow::{Context, Result, bail, ensure};

use super::TRUNCATED;

/// A state dict takes about 150 bytes a tensor, whatever their sizes.
const MAX_PICKLE_BYTES: u64 = 4 << 20;
/// The limit on a string. Names of tensors and of functions are shorter.
const MAX_TEXT_BYTES: u64 = 256;

pub(super) enum Object {
    /// A string, or the dotted name of a class or function.
    Text(String),
    /// A number that could be a size.
    Size(usize),
    /// A tuple or a list.
    Items(Vec<usize>),
    Dict(Vec<(usize, usize)>),
    Call {
        function: usize,
        arguments: usize,
    },
    Other,
}

#[derive(Default)]
pub(super) struct Pickle {
    objects: Vec<Object>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: HashMap<u64, usize>,
}

impl Index<usize> for Pickle {
    type Output = Object;

    fn index(&self, index: usize) -> &Object {
        &self.objects[index]
    }
}

impl Pickle {
    /// Reads one pickle, and no byte past its end.
    pub(super) fn read(reader: &mut impl Read) -> Result<Self> {
        let mut input = Input(reader.take(MAX_PICKLE_BYTES));
        let mut pickle = Self::default();
        loop {
            match input.number(1)? as u8 {
                b'.' => return pickle.top().map(|_| pickle),
                opcode => pickle.apply(opcode, &mut input)?,
            }
        }
    }

    pub(super) fn root(&self) -> usize {
        self.stack[self.stack.len() - 1]
    }

    pub(super) fn text(&self, index: usize) -> Option<&str> {
        if let Object::Text(text) = &self[index] { Some(text) } else { None }
    }

    pub(super) fn size(&self, index: usize) -> Option<usize> {
        if let Object::Size(size) = self[index] { Some(size) } else { None }
    }

    pub(super) fn items(&self, index: usize) -> Option<&[usize]> {
        if let Object::Items(items) = &self[index] { Some(items) } else { None }
    }

    /// The function's name and its arguments.
    pub(super) fn call(&self, index: usize) -> Option<(&str, &[usize])> {
        let Object::Call { function, arguments } = self[index] else { return None };
        Some((self.text(function)?, self.items(arguments)?))
    }

    /// The opcodes' names are those of Python's `pickletools`.
    fn apply(&mut self, opcode: u8, input: &mut Input<impl Read>) -> Result<()> {
        let object = match opcode {
            b'N' | 0x88 | 0x89 => Object::Other,             // NONE, NEWTRUE, NEWFALSE
            b'G' => input.number(8).map(|_| Object::Other)?, // BINFLOAT
            b'K' => Object::Size(input.number(1)? as usize), // BININT1
            b'M' => Object::Size(input.number(2)? as usize), // BININT2
            b'J' => signed(&input.bytes(4)?),                // BININT
            0x8a => signed(&input.counted(1)?),              // LONG1
            b'U' | 0x8c => Object::Text(utf8(input.counted(1)?)?), // SHORT_BINSTRING, SHORT_BINUNICODE
            b'T' | b'X' => Object::Text(utf8(input.counted(4)?)?), // BINSTRING, BINUNICODE
            b')' | b']' => Object::Items(Vec::new()),        // EMPTY_TUPLE, EMPTY_LIST
            0x85..=0x87 => Object::Items(self.pop(opcode - 0x84)?), // TUPLE1 to TUPLE3
            b't' => Object::Items(self.pop_to_mark()?),      // TUPLE
            b'}' => Object::Dict(Vec::new()),                // EMPTY_DICT
            b'c' => Object::Text(input.line()? + "." + &input.line()?), // GLOBAL
            0x93 => self.stack_global()?,
            b'R' => self.reduce()?,
            _ => return self.apply_to_stack(opcode, input),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    /// Applies the opcodes that create no object.
    fn apply_to_stack(&mut self, opcode: u8, input: &mut Input<impl Read>) -> Result<()> {
        match opcode {
            0x80 => drop(input.number(1)?),                            // PROTO
            0x95 => drop(input.number(8)?),                            // FRAME
            b'(' => self.marks.push(self.stack.len()),                 // MARK
            b'Q' => {}                  // BINPERSID: a storage's description stands for it
            b'b' => drop(self.pop(1)?), // BUILD: the attributes of a state dict
            b'q' => self.remember(input.number(1)?)?, // BINPUT
            b'r' => self.remember(input.number(4)?)?, // LONG_BINPUT
            0x94 => self.remember(self.memo.len() as u64)?, // MEMOIZE
            b'h' => self.recall(input.number(1)?)?, // BINGET
            b'j' => self.recall(input.number(4)?)?, // LONG_BINGET
            b'a' => self.pop(1).and_then(|items| self.extend(items))?, // APPEND
            b's' => self.pop(2).and_then(|items| self.extend(items))?, // SETITEM
            b'e' | b'u' => self.pop_to_mark().and_then(|items| self.extend(items))?, // APPENDS, SETITEMS
            _ => bail!("it is damaged, or holds more than a state dict (pickle opcode {opcode:#04x})"),
        }
        Ok(())
    }

    fn stack_global(&mut self) -> Result<Object> {
        let parts = self.pop(2)?;
        let parts: Option<Vec<_>> = parts.into_iter().map(|part| self.text(part)).collect();
        let name = parts.context(TRUNCATED)?.join(".");
        ensure!(name.len() as u64 <= MAX_TEXT_BYTES, TRUNCATED);
        Ok(Object::Text(name))
    }

    fn reduce(&mut self) -> Result<Object> {
        let operands = self.pop(2)?;
        let (function, arguments) = (operands[0], operands[1]);
        Ok(match self.text(function) {
            Some("collections.OrderedDict") => Object::Dict(Vec::new()),
            _ => Object::Call { function, arguments },
        })
    }

    fn extend(&mut self, items: Vec<usize>) -> Result<()> {
        let container = self.top()?;
        match &mut self.objects[container] {
            Object::Items(list) => list.extend(items),
            Object::Dict(entries) => entries.extend(items.chunks_exact(2).map(|pair| (pair[0], pair[1]))),
            _ => {}
        }
        Ok(())
    }

    fn remember(&mut self, slot: u64) -> Result<()> {
        self.memo.insert(slot, self.top()?);
        Ok(())
    }

    fn recall(&mut self, slot: u64) -> Result<()> {
        self.stack.push(*self.memo.get(&slot).context(TRUNCATED)?);
        Ok(())
    }

    fn top(&self) -> Result<usize> {
        self.stack.last().copied().context(TRUNCATED)
    }

    fn pop(&mut self, count: u8) -> Result<Vec<usize>> {
        let from = self.stack.len().checked_sub(count.into()).context(TRUNCATED)?;
        Ok(self.stack.drain(from..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<usize>> {
        let from = self.marks.pop().filter(|&mark| mark <= self.stack.len()).context(TRUNCATED)?;
        Ok(self.stack.drain(from..).collect())
    }
}

struct Input<R>(R);

impl<R: Read> Input<R> {
    fn bytes(&mut self, count: u64) -> Result<Vec<u8>> {
        ensure!(count <= MAX_TEXT_BYTES, "it is damaged, or holds more than a state dict (a long string)");
        let mut bytes = vec![0; count as usize];
        self.0.read_exact(&mut bytes).context(TRUNCATED)?;
        Ok(bytes)
    }

    fn number(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes[..width]).context(TRUNCATED)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Reads a length of `width` bytes, and then that many bytes.
    fn counted(&mut self, width: usize) -> Result<Vec<u8>> {
        let count = self.number(width)?;
        self.bytes(count)
    }

    fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        loop {
            ensure!((line.len() as u64) < MAX_TEXT_BYTES, TRUNCATED);
            match self.number(1)? as u8 {
                b'\n' => return utf8(line),
                byte => line.push(byte),
            }
        }
    }
}

fn utf8(bytes: Vec<u8>) -> Result<String> {
    String::from_utf8(bytes).context(TRUNCATED)
}

/// A little-endian integer in two's complement.
fn signed(bytes: &[u8]) -> Object {
    if bytes.len() > size_of::<usize>() || bytes.last().is_some_and(|byte| byte & 0x80 != 0) {
        return Object::Other;
    }
    Object::Size(bytes.iter().rev().fold(0, |size, &byte| size << 8 | usize::from(byte)))
}
