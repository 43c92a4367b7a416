//! The seam between the engine and an objective, tried with a loss that is no plain sum over targets.

use std::rc::Rc;

use comm::SingleRank;
use config::options::DpoLoss;
use fsdp::{Mesh, Purpose, ShardedParams, State};
use kernels::{Cpu, Dtype, Isa, fold_in};
use model::{Decoder, ModelSpec, Recomputation, Sequence};
use serde_json::json;

use super::microbatch::MicroBatch;
use super::sharded_model::{ShardedModel, layout};
use crate::objective::dpo::Dpo;
use crate::objective::{self, Objective, Sample, StepRow};

#[test]
fn an_objective_that_reads_log_probs_gets_the_gradient_of_its_loss() {
    const LOSS_SCALE: f32 = 0.5;
    const STEP: f32 = 1e-2;
    let config = json!({
        "model_type": "llama", "vocab_size": 11, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2,
        "num_attention_heads": 2, "tie_word_embeddings": true,
    });
    let decoder = Decoder::new(ModelSpec::from_config(&config).unwrap());
    let device = Rc::new(Cpu::new(Isa::choose().unwrap(), 1).unwrap());
    let group = Rc::new(SingleRank(device.clone()));
    let mesh = Mesh {
        shards: group.clone(),
        replicas: group,
        reshard_after_forward: true,
        resident_units: 0,
        offloaded_units: 0,
    };
    let optimizer = fsdp::AdamW { beta1: 0.9, beta2: 0.9, epsilon: 1.0, weight_decay: 0.0, is_8bit: false };
    let objective = Dpo(config::options::Dpo { beta: 1.0, ..objective::tests::dpo(DpoLoss::Sigmoid) });
    let loss = objective.loss(vec![StepRow::default()]);
    let model = ShardedModel {
        decoder: &decoder,
        objective: &objective,
        runtime: decoder.runtime(device.clone(), Dtype::F32, 8).unwrap(),
        params: ShardedParams::new(
            device.clone(),
            mesh,
            layout(&decoder, Some(&optimizer), 1, usize::MAX),
            Dtype::F32,
            &[],
        )
        .unwrap(),
        device,
        recomputation: Recomputation { recomputed_blocks: 1, ..Default::default() },
    };
    let micro_batch = MicroBatch {
        sequences: vec![
            Sequence::new(&[3, 5, 7], vec![(1, 7), (2, 9)]),
            Sequence::new(&[3, 5, 2], vec![(1, 2), (2, 4)]),
        ],
        samples: vec![Sample { row_index: 0, target_counts: [2, 2] }],
    };
    let batch = model.upload(&micro_batch).unwrap();

    // The weights are random, and then moved by `step` times `direction`.
    let load = |direction: &[Vec<f32>], step: f32| {
        let fill = |parameter: usize, _, values: &mut [f32]| {
            for (element, value) in values.iter_mut().enumerate() {
                let initial = (fold_in(parameter as u64, element as u64) % 1000) as f32 / 1000.0 - 0.5;
                *value = initial + step * direction[parameter][element];
            }
            Ok(())
        };
        model.params.load(State::Weights, |_| true, fill).unwrap();
    };
    let mut gradient: Vec<_> =
        decoder.parameters.iter().map(|parameter| vec![0.0; parameter.elements()]).collect();
    load(&gradient, 0.0);
    let forward = model.forward(&batch, Purpose::Training { accumulate: false, is_last: true }).unwrap();
    forward.backward(&micro_batch, &*loss, LOSS_SCALE).unwrap();
    let norm = model.params.squared_gradient_norm().unwrap().sqrt() as f32;
    let copy = |parameter: usize, _, values: &[f32]| {
        gradient[parameter].copy_from_slice(values);
        Ok(())
    };
    model.params.save(State::Gradients, |_| true, copy).unwrap();

    let loss_at = |step: f32| {
        load(&gradient, step / norm);
        let stats = model.forward(&batch, Purpose::Evaluation).unwrap().score().unwrap();
        let stats = model.read_stats(&micro_batch.samples, &stats).unwrap();
        LOSS_SCALE * loss.score(&micro_batch.samples[0], &stats[0]).loss as f32
    };
    let slope = (loss_at(STEP) - loss_at(-STEP)) / (2.0 * STEP);
    assert!(norm > 0.1 && (slope - norm).abs() < 5e-3 * norm, "the slope is {slope}, and the norm {norm}");
}
