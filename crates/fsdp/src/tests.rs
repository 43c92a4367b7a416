//! The order of all-gathers, computation and reduce-scatters, as rank 0 of 2 sees it through recording collectives.
//!
//! In a trace, `AG1` starts the all-gather of unit 1 and `ag1` waits for it; `RS` and `rs` are the same for a
//! reduce-scatter, with `+` if it accumulates. `F1` and `B1` are the unit's forward and backward computation.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;
use comm::{Collectives, Pending, SingleRank};
use kernels::{Backend, Dry, Dtype, Gradient, Storage, Tensor};

use crate::{Gathered, Layout, Mesh, ParamInfo, Purpose, ShardedParams};

const UNITS: usize = 4;
const SHARDS: usize = 2;
/// Unit u has shards of (u + 1) times this length, by which the recorder knows it.
const SHARD_LEN: usize = 128;
const FIRST_MICRO_BATCH: Purpose = Purpose::Training { accumulate: false };

#[derive(Default)]
struct Recorder {
    device: Dry,
    trace: RefCell<Vec<String>>,
}

impl Recorder {
    fn record(&self, event: String) {
        self.trace.borrow_mut().push(event);
    }

    fn start<T: 'static>(&self, collective: &str, shard: &Tensor, suffix: &str, result: T) -> Pending<'_, T> {
        let event = format!("{collective}{}{suffix}", shard.len() / SHARD_LEN - 1);
        self.record(event.clone());
        Pending::new(move || {
            self.record(event.to_lowercase());
            Ok(result)
        })
    }
}

impl Collectives for Recorder {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        SHARDS
    }

    fn allocate_shard(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        self.device.allocate(1, len, dtype)
    }

    fn all_gather(&self, shard: &Tensor) -> Result<Pending<'_, Tensor>> {
        let unsharded = self.device.allocate(1, SHARDS * shard.len(), shard.dtype())?;
        Ok(self.start("AG", shard, "", unsharded))
    }

    fn allocate_unsharded_grad(&self, len: usize) -> Result<Tensor> {
        self.device.allocate(1, len, Dtype::F32)
    }

    fn reduce_scatter(&self, _: Tensor, shard: Gradient) -> Result<Pending<'_, ()>> {
        Ok(self.start("RS", &shard.tensor, if shard.accumulate { "+" } else { "" }, ()))
    }

    fn all_reduce(&self, _: &Tensor) -> Result<()> {
        unreachable!("a pass does not all-reduce")
    }

    fn all_gather_u64(&self, _: &[u64]) -> Result<Vec<Vec<u64>>> {
        unreachable!("a pass never makes the host wait for the other ranks")
    }
}

/// A model of one parameter in each unit.
#[derive(Clone, Copy)]
struct Case {
    purpose: Purpose,
    reshard_after_forward: bool,
    tied: bool,
    lowest_trainable_unit: usize,
}

const FULL_SHARD: Case =
    Case { purpose: FIRST_MICRO_BATCH, reshard_after_forward: true, tied: false, lowest_trainable_unit: 0 };

/// What a pass did, and the units whose weights were present during each visit.
struct Observed {
    trace: String,
    present: String,
}

impl Case {
    fn run(self) -> Observed {
        let recorder = Rc::new(Recorder::default());
        let params = self.params(&recorder);
        let mut present = Vec::new();
        let mut visit = |direction: char, unit: usize, gathered: Gathered| {
            recorder.record(format!("{direction}{unit}"));
            let units = (0..UNITS).filter(|&unit| gathered.weights[unit].is_some());
            present.push(units.map(|unit| unit.to_string()).collect::<String>());
            assert_eq!(gathered.gradients[unit].is_some(), direction == 'B');
            Ok(())
        };
        let mut pass = params.pass(self.purpose);
        let is_training = self.purpose != Purpose::Evaluation;
        for unit in 0..UNITS - usize::from(is_training) {
            pass.forward(unit, |gathered| visit('F', unit, gathered)).unwrap();
        }
        if is_training {
            for unit in (self.lowest_trainable_unit..UNITS).rev() {
                pass.backward(unit, |gathered| visit('B', unit, gathered)).unwrap();
            }
        }
        Observed { trace: recorder.trace.take().join(" "), present: present.join(" ") }
    }

    fn params(self, recorder: &Rc<Recorder>) -> ShardedParams {
        let info = |unit| ParamInfo {
            unit,
            len: (unit + 1) * SHARD_LEN * SHARDS,
            trainable: unit >= self.lowest_trainable_unit,
            decays: true,
            storage: Storage::Dense,
        };
        let layout = Layout::new(&Vec::from_iter((0..UNITS).map(info)), UNITS, self.tied, SHARDS);
        let device = Rc::new(Dry::default());
        let mesh = Mesh {
            shards: recorder.clone(),
            replicas: Rc::new(SingleRank(device.clone())),
            reshard_after_forward: self.reshard_after_forward,
        };
        ShardedParams::new(device, mesh, layout, Dtype::Bf16, &[]).unwrap()
    }
}

/// Each unit is prefetched before the one before it computes.
const FORWARD: &str = "AG0 AG1 ag0 F0 AG2 ag1 F1 AG3 ag2 F2";

#[test]
fn full_sharding_gathers_one_unit_ahead_and_reduces_one_behind() {
    let observed = FULL_SHARD.run();
    let backward = "ag3 B3 RS3 AG1 B2 RS2 rs3 AG0 ag1 B1 RS1 rs2 ag0 B0 RS0 rs1 rs0";
    assert_eq!(observed.trace, format!("{FORWARD} {backward}"));
    assert_eq!(observed.present, "0 1 2 23 2 1 0");
}

#[test]
fn without_resharding_each_unit_is_gathered_once() {
    let observed = Case { reshard_after_forward: false, ..FULL_SHARD }.run();
    assert_eq!(observed.trace, format!("{FORWARD} ag3 B3 RS3 B2 RS2 rs3 B1 RS1 rs2 B0 RS0 rs1 rs0"));
    assert_eq!(observed.present, "0 01 012 0123 012 01 0");
}

#[test]
fn a_tied_embedding_stays_gathered_and_is_reduced_once() {
    let observed = Case { tied: true, ..FULL_SHARD }.run();
    assert_eq!(observed.trace, format!("{FORWARD} ag3 B3 RS3 AG1 B2 RS2 rs3 ag1 B1 RS1 rs2 B0 RS0 rs1 rs0"));
    assert_eq!(observed.present, "0 01 02 023 02 01 0");
}

#[test]
fn nothing_below_the_lowest_trainable_unit_is_gathered_again() {
    let observed = Case { lowest_trainable_unit: 2, ..FULL_SHARD }.run();
    assert_eq!(observed.trace, format!("{FORWARD} ag3 B3 RS3 B2 RS2 rs3 rs2"));
}

#[test]
fn later_micro_batches_accumulate_in_the_same_order() {
    let later = Case { purpose: Purpose::Training { accumulate: true }, ..FULL_SHARD }.run().trace;
    assert_eq!(later.replace('+', ""), FULL_SHARD.run().trace);
    assert_eq!(later.matches('+').count(), 2 * UNITS);
}

#[test]
fn evaluation_holds_one_unit_and_reduces_nothing() {
    let observed = Case { purpose: Purpose::Evaluation, reshard_after_forward: false, ..FULL_SHARD }.run();
    assert_eq!(observed.trace, format!("{FORWARD} ag3 F3"));
    assert_eq!(observed.present, "0 1 2 3");
}
