//! Values that the first layer to need them makes, and that later layers share.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;

pub(super) struct Memo<K, V>(RefCell<BTreeMap<K, Rc<V>>>);

impl<K: Ord, V> Memo<K, V> {
    pub(super) fn new() -> Self {
        Self(RefCell::default())
    }

    pub(super) fn get_or_make(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<Rc<V>> {
        if let Some(value) = self.0.borrow().get(&key) {
            return Ok(value.clone());
        }
        let value = Rc::new(make()?);
        self.0.borrow_mut().insert(key, value.clone());
        Ok(value)
    }
}
