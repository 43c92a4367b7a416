//! Where the sequences of a recurrence find their initial states, and where they leave their final ones.

use std::ops::Range;

use anyhow::Result;

use crate::{Backend, Tensor};

/// On the device, this stands for no slot.
pub const NO_SLOT: u32 = u32::MAX;

/// The slots of one sequence, in a tensor that has a state in each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slots {
    /// The state before its first token. With `None` that is zero.
    pub initial: Option<usize>,
    /// Where the state after its last token goes. With `None` nothing reads that.
    pub last: Option<usize>,
}

/// Consecutive sequences, none of which needs the state of another.
#[derive(Clone, Debug)]
pub struct Depth {
    pub sequences: Range<usize>,
    /// The same sequences, as indices of [`StateSlots::siblings`].
    pub sibling_groups: Range<usize>,
}

pub struct StateSlots {
    slots: Vec<Slots>,
    depths: Vec<Depth>,
    siblings: Vec<Vec<usize>>,
    /// U32 [sequences, 2].
    on_device: Tensor,
    /// The groups of siblings end to end, and their bounds. Only a tree has them.
    siblings_on_device: Option<[Tensor; 2]>,
}

impl StateSlots {
    /// Each sequence starts from its parent's final state, so each parent has a slot. They are sorted by depth.
    pub fn of_tree(device: &dyn Backend, parents: &[Option<usize>]) -> Result<Self> {
        let mut children = vec![Vec::new(); parents.len()];
        let mut siblings = Vec::new();
        for (sequence, parent) in parents.iter().enumerate() {
            match *parent {
                Some(parent) => children[parent].push(sequence),
                None => siblings.push(vec![sequence]),
            }
        }
        let mut slots = vec![Slots::default(); parents.len()];
        let (roots, mut depths) = (siblings.len(), Vec::new());
        let mut depth = Depth { sequences: 0..roots, sibling_groups: 0..roots };
        while !depth.sequences.is_empty() {
            let (start, mut end) = (depth.sequences.end, depth.sequences.end);
            for parent in depth.sequences.clone().filter(|&parent| !children[parent].is_empty()) {
                let slot = Some(siblings.len() - roots);
                slots[parent].last = slot;
                children[parent].iter().for_each(|&child| slots[child].initial = slot);
                siblings.push(children[parent].clone());
                end += children[parent].len();
            }
            let sibling_groups = depth.sibling_groups.end..siblings.len();
            let mut members = siblings[depth.sibling_groups.clone()].iter().flatten();
            assert!(members.all(|member| depth.sequences.contains(member)), "{parents:?} are not by depth");
            depths.push(std::mem::replace(&mut depth, Depth { sequences: start..end, sibling_groups }));
        }

        let members = Vec::from_iter(siblings.iter().flatten().map(|&sequence| sequence as u32));
        let mut bounds = vec![0];
        for group in &siblings {
            bounds.push(bounds[bounds.len() - 1] + group.len() as u32);
        }
        Ok(Self {
            on_device: upload(device, &slots)?,
            siblings_on_device: Some([device.indices(&members)?, device.indices(&bounds)?]),
            slots,
            depths,
            siblings,
        })
    }

    /// No sequence touches a slot that another writes, as in generation. There is no backward pass.
    pub fn independent(device: &dyn Backend, slots: Vec<Slots>) -> Result<Self> {
        let depths = vec![Depth { sequences: 0..slots.len(), sibling_groups: 0..0 }];
        let on_device = upload(device, &slots)?;
        Ok(Self { slots, depths, siblings: Vec::new(), on_device, siblings_on_device: None })
    }

    pub fn slots(&self) -> &[Slots] {
        &self.slots
    }

    /// Counts the slots up to the highest that is used.
    pub fn count(&self) -> usize {
        let used = self.slots.iter().flat_map(|slots| [slots.initial, slots.last]).flatten();
        used.max().map_or(0, |highest| highest + 1)
    }

    pub fn depths(&self) -> &[Depth] {
        &self.depths
    }

    /// Returns each root by itself, and then each parent's children. Their gradients are summed in this order.
    pub fn siblings(&self) -> &[Vec<usize>] {
        &self.siblings
    }

    /// Returns [`Self::slots`] as U32 [sequences, 2].
    pub fn on_device(&self) -> &Tensor {
        &self.on_device
    }

    /// For a tree, returns [`Self::siblings`] end to end and then the groups' bounds, as U32 vectors.
    pub fn siblings_on_device(&self) -> Option<&[Tensor; 2]> {
        self.siblings_on_device.as_ref()
    }
}

fn upload(device: &dyn Backend, slots: &[Slots]) -> Result<Tensor> {
    let both = slots.iter().flat_map(|slots| [slots.initial, slots.last]);
    let words = Vec::from_iter(both.map(|slot| slot.map_or(NO_SLOT, |slot| slot as u32)));
    Ok(device.indices(&words)?.reshape(slots.len(), 2))
}
