//! The order of all-gathers, computation and reduce-scatters, as rank 0 of 2 sees it through recording collectives.
//!
//! In a trace, `AG1` starts the all-gather of unit 1 and `ag1` waits for it; `RS` and `rs` are the same for a
//! reduce-scatter, with `+` if it accumulates, and `AR` and `ar` for the replicas' all-reduce.
//! `F1` and `B1` are the unit's forward and backward computation.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use comm::{Collectives, DryCollectives, Pending, SingleRank, Transport};
use kernels::{Backend, Dry, Dtype, Gradient, Storage, Tensor};

use crate::{
    AdamW, Gathered, Layout, Mesh, Optimizer, ParamInfo, Purpose, ShardedParams, StepSettings, Table,
};

const UNITS: usize = 4;
const SHARDS: usize = 2;
/// Unit u has shards of (u + 1) times this length, by which the recorder knows it.
const SHARD_LEN: usize = 128;
const FIRST_MICRO_BATCH: Purpose = Purpose::Training { accumulate: false, is_last: false };
const OPTIMIZER: AdamW = AdamW { beta1: 0.9, beta2: 0.9, epsilon: 1.0, weight_decay: 0.0, is_8bit: false };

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

    fn all_gather_in_place(&self, shard: &Tensor, _: &Tensor) -> Result<Pending<'_, ()>> {
        Ok(self.start("AG", shard, "", ()))
    }

    fn gradient_dtype(&self) -> Dtype {
        Dtype::Bf16
    }

    fn allocate_unsharded_grad(&self, len: usize) -> Result<Tensor> {
        self.device.allocate(1, len, Dtype::Bf16)
    }

    fn reduce_scatter(&self, _: Tensor, shard: Gradient) -> Result<Pending<'_, ()>> {
        Ok(self.start("RS", &shard.tensor, if shard.accumulate { "+" } else { "" }, ()))
    }

    fn all_reduce(&self, shard: &Tensor) -> Result<Pending<'_, ()>> {
        Ok(self.start("AR", shard, "", ()))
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
    resident_units: usize,
    /// This is given if the first unit is a table.
    table: Option<Table>,
    lowest_trainable_unit: usize,
}

const FULL_SHARD: Case = Case {
    purpose: FIRST_MICRO_BATCH,
    reshard_after_forward: true,
    resident_units: 0,
    table: None,
    lowest_trainable_unit: 0,
};

/// What a pass did, and the units whose weights were present during each visit.
struct Observed {
    trace: String,
    present: String,
}

impl Case {
    fn run(self) -> Observed {
        let recorder = Rc::new(Recorder::default());
        self.run_on(&self.params(&recorder), &recorder)
    }

    fn run_on(self, params: &ShardedParams, recorder: &Recorder) -> Observed {
        let mut present = Vec::new();
        let mut visit = |direction: char, unit: usize, gathered: Gathered| {
            recorder.record(format!("{direction}{unit}"));
            let units = (0..UNITS).filter(|&unit| gathered.weights[unit].is_some());
            present.push(units.map(|unit| unit.to_string()).collect::<String>());
            let is_in_pieces =
                direction == 'B' && unit == 0 && self.table.is_some_and(|table| !table.is_head);
            assert_eq!(gathered.gradients[unit].is_some(), direction == 'B' && !is_in_pieces);
            if is_in_pieces { gathered.tables.add(0, &mut |_, _| Ok(())) } else { Ok(()) }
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
            is_fused: false,
            storage: Storage::Dense,
            has_quantized_states: false,
            table: self.table.filter(|_| unit == 0),
            experts: None,
        };
        let layout = Layout::new(&Vec::from_iter((0..UNITS).map(info)), UNITS, SHARDS, usize::MAX);
        let device = Rc::new(Dry::default());
        let mesh = Mesh {
            shards: recorder.clone(),
            replicas: recorder.clone(),
            resident_units: self.resident_units,
            offloaded_units: 0,
            reshard_after_forward: self.reshard_after_forward,
        };
        ShardedParams::new(device, mesh, layout, Dtype::Bf16, OPTIMIZER.states()).unwrap()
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
    let observed = Case { table: Some(Table { cols: 1, is_head: true }), ..FULL_SHARD }.run();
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
    let later =
        Case { purpose: Purpose::Training { accumulate: true, is_last: false }, ..FULL_SHARD }.run().trace;
    assert_eq!(later.replace('+', ""), FULL_SHARD.run().trace);
    assert_eq!(later.matches('+').count(), 2 * UNITS);
}

#[test]
fn evaluation_holds_one_unit_and_reduces_nothing() {
    let observed = Case { purpose: Purpose::Evaluation, reshard_after_forward: false, ..FULL_SHARD }.run();
    assert_eq!(observed.trace, format!("{FORWARD} ag3 F3"));
    assert_eq!(observed.present, "0 1 2 3");
}

#[test]
fn a_plain_lookup_is_not_gathered_for_its_backward_pass() {
    let observed = Case { table: Some(Table { cols: 1, is_head: false }), ..FULL_SHARD }.run();
    assert_eq!(observed.trace, format!("{FORWARD} ag3 B3 RS3 AG1 B2 RS2 rs3 ag1 B1 RS1 rs2 rs1 B0 RS0 rs0"));
}

#[test]
fn no_rank_holds_more_than_an_eighth_of_a_large_tables_fp32_gradient() {
    for (rows, cols, shards, is_head) in
        [(262_144, 8960, 8, false), (262_208, 1152, 3, true), (248_320, 1001, 64, true)]
    {
        let table = Some(Table { cols, is_head });
        let info = ParamInfo {
            unit: 0,
            len: rows * cols,
            trainable: true,
            decays: true,
            is_fused: false,
            storage: Storage::Dense,
            has_quantized_states: false,
            table,
            experts: None,
        };
        let (device, buffers) = (Rc::new(Dry::default()), Rc::new(Dry::default()));
        let mesh = Mesh {
            shards: Rc::new(DryCollectives::new(buffers.clone(), shards, Transport::SharedMemory)),
            replicas: Rc::new(SingleRank(device.clone())),
            reshard_after_forward: true,
            resident_units: 0,
            offloaded_units: 0,
        };
        let params =
            ShardedParams::new(device, mesh, Layout::new(&[info], 1, shards, usize::MAX), Dtype::F32, &[])
                .unwrap();
        let (resident, mut writes) = (buffers.bytes_in_use(), vec![0; rows]);
        let mut write = |rows: Range<usize>, gradient: Gradient| {
            assert_eq!(gradient.tensor.len(), rows.len() * cols);
            writes[rows].iter_mut().for_each(|count| *count += 1);
            Ok(())
        };
        params.pass(FIRST_MICRO_BATCH).backward(0, |gathered| gathered.tables.add(0, &mut write)).unwrap();
        assert!(writes.iter().all(|&count| count == 1));
        // Aligning the pieces to whole rows adds a little.
        let share = (buffers.peak_bytes() - resident) as f64 / (4 * rows * cols) as f64;
        assert!(share < 0.135, "{share} of {rows} x {cols}");
    }
}

#[test]
fn replicas_reduce_each_unit_behind_the_last_backward_pass() {
    let observed =
        Case { purpose: Purpose::Training { accumulate: false, is_last: true }, ..FULL_SHARD }.run();
    let backward =
        "ag3 B3 RS3 AG1 B2 RS2 rs3 AR3 AG0 ag1 B1 RS1 rs2 AR2 ar3 ag0 B0 RS0 rs1 AR1 ar2 rs0 AR0 ar1 ar0";
    assert_eq!(observed.trace, format!("{FORWARD} {backward}"));
}

#[test]
fn resident_units_are_gathered_only_after_their_weights_change() {
    let case = Case { resident_units: 3, lowest_trainable_unit: 2, ..FULL_SHARD };
    let recorder = Rc::new(Recorder::default());
    let params = case.params(&recorder);
    let gathers = || {
        let trace = case.run_on(&params, &recorder).trace;
        trace.split(' ').filter(|event| event.starts_with("AG")).collect::<Vec<_>>().join(" ")
    };
    assert_eq!([gathers(), gathers()], ["AG0 AG1 AG2 AG3", "AG0"]);
    params.optimizer_step(&OPTIMIZER, StepSettings { step: 1, lr: 0.0, clip: 1.0 }).unwrap();
    assert_eq!(gathers(), "AG0 AG2 AG3", "the frozen unit 1 has not changed");
    params.load(crate::State::Weights, |_| false, |_, _, _| Ok(())).unwrap();
    assert_eq!(gathers(), "AG0 AG1 AG2 AG3");
}

#[test]
fn the_first_resident_units_are_gathered_during_the_update() {
    let (case, recorder) = (Case { resident_units: UNITS, ..FULL_SHARD }, Rc::new(Recorder::default()));
    let params = case.params(&recorder);
    params.optimizer_step(&OPTIMIZER, StepSettings { step: 1, lr: 0.0, clip: 1.0 }).unwrap();
    let trace = case.run_on(&params, &recorder).trace;
    assert!(trace.starts_with("AG0 AG1 ag0 ag1 F0 AG2 F1 AG3 ag2 F2 ag3 B3"), "{trace}");
}
