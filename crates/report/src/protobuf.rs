//! Writes protocol buffers, as far as TensorBoard's and W&B's records need them.

#[derive(Default)]
pub(crate) struct Message(Vec<u8>);

pub(crate) fn message() -> Message {
    Message::default()
}

impl Message {
    pub(crate) fn int(self, field: u32, value: i64) -> Self {
        self.key(field, 0).varint(value as u64)
    }

    pub(crate) fn double(self, field: u32, value: f64) -> Self {
        self.key(field, 1).raw(&value.to_le_bytes())
    }

    pub(crate) fn float(self, field: u32, value: f32) -> Self {
        self.key(field, 5).raw(&value.to_le_bytes())
    }

    /// A string, or a message within this one.
    pub(crate) fn bytes(self, field: u32, value: impl AsRef<[u8]>) -> Self {
        self.key(field, 2).varint(value.as_ref().len() as u64).raw(value.as_ref())
    }

    /// A repeated or an optional field.
    pub(crate) fn each(self, field: u32, values: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        values.into_iter().fold(self, |message, value| message.bytes(field, value))
    }

    fn key(self, field: u32, wire_type: u32) -> Self {
        self.varint((field << 3 | wire_type).into())
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
