//! The router's choices, and the sum over each token's rows. Beside the experts' GEMMs, scalar loops cost little here.

use anyhow::Result;

use super::Cpu;
use super::elementwise::sum_into;
use super::raw_row::optional_row;
use super::simd::vectorised;
use super::threads::rows_per_task;
use crate::host::RawMatrix;
use crate::{CombineRows, Route, RouteBackward, RouterParams, Routing, Tensor};

/// A token's exponentials and comparisons take about as long as this many plain elements for each expert.
const WORK_PER_EXPERT: usize = 16;

fn vector<'a, T: bytemuck::Pod>(tensor: &Tensor) -> &'a mut [T] {
    RawMatrix::of(&tensor.reshape(1, tensor.len())).row_mut(0)
}

/// [`RouterParams`] that threads can share.
#[derive(Clone, Copy)]
struct Weighting<'a> {
    renormalize: bool,
    expert_scales: Option<&'a [f32]>,
    multiplicities: Option<&'a [f32]>,
}

impl Weighting<'_> {
    fn of(RouterParams { renormalize, expert_scales, multiplicities }: RouterParams) -> Self {
        let [expert_scales, multiplicities] =
            [expert_scales, multiplicities].map(|tensor| tensor.map(|tensor| RawMatrix::of(tensor).row(0)));
        Self { renormalize, expert_scales, multiplicities }
    }

    fn divisor(self, probabilities: &[f32], chosen: &[u32]) -> f32 {
        if self.renormalize { chosen.iter().map(|&expert| probabilities[expert as usize]).sum() } else { 1.0 }
    }

    fn scale(self, expert: usize) -> f32 {
        self.expert_scales.map_or(1.0, |scales| scales[expert])
    }

    fn multiplicity(self, token: usize) -> f32 {
        self.multiplicities.map_or(1.0, |multiplicities| multiplicities[token])
    }
}

pub(super) fn route(cpu: &Cpu, op: Route) -> Result<()> {
    let [logits, probabilities, choices] =
        [op.logits, &op.out.probabilities, &op.out.choices].map(RawMatrix::of);
    let (weighting, weighted) = (Weighting::of(op.params), op.weighted_probabilities.map(RawMatrix::of));
    cpu.threads.parallel_ranges(logits.rows, rows_per_task(WORK_PER_EXPERT * logits.cols), |_, tokens| {
        for token in tokens {
            softmax(logits.row(token), probabilities.row_mut(token));
            choose(logits.row(token), choices.row_mut(token));
            if let Some(weighted) = weighted {
                let pairs = weighted.row_mut::<f32>(token).iter_mut().zip(probabilities.row::<f32>(token));
                pairs.for_each(|(to, p)| *to = weighting.multiplicity(token) * p);
            }
        }
    })?;
    sort(op);
    Ok(())
}

fn softmax(logits: &[f32], probabilities: &mut [f32]) {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    probabilities.iter_mut().zip(logits).for_each(|(p, logit)| *p = (logit - largest).exp());
    let total: f32 = probabilities.iter().sum();
    probabilities.iter_mut().for_each(|p| *p /= total);
}

/// Keeps the best experts so far in order, and inserts each that beats one of them.
fn choose(logits: &[f32], chosen: &mut [u32]) {
    let key = |expert: usize| logits[expert].max(f32::MIN);
    for expert in 0..logits.len() {
        let kept = expert.min(chosen.len());
        let beaten =
            chosen[..kept].iter().rev().take_while(|&&other| key(expert) > key(other as usize)).count();
        let place = kept - beaten;
        if place < chosen.len() {
            chosen.copy_within(place..kept.min(chosen.len() - 1), place + 1);
            chosen[place] = expert as u32;
        }
    }
}

/// A counting sort, which leaves each expert's rows in the order of their tokens.
fn sort(Route { params, out, counts, dense_weights, .. }: Route) {
    let Routing { probabilities, choices, rows, tokens, weights, starts } = out;
    let starts = vector::<u32>(starts);
    starts.fill(0);
    vector::<u32>(choices).iter().for_each(|&expert| starts[expert as usize + 1] += 1);
    (1..starts.len()).for_each(|expert| starts[expert] += starts[expert - 1]);

    dense_weights.inspect(|dense| vector::<f32>(dense).fill(0.0));
    let [probabilities, choices, rows] = [probabilities, choices, rows].map(RawMatrix::of);
    let (tokens, weights, dense) =
        (vector::<u32>(tokens), vector::<f32>(weights), dense_weights.map(RawMatrix::of));
    let (weighting, mut next_rows) = (Weighting::of(params), starts.to_vec());
    for token in 0..choices.rows {
        let (p, chosen) = (probabilities.row::<f32>(token), choices.row::<u32>(token));
        let divisor = weighting.divisor(p, chosen);
        for (&expert, row) in chosen.iter().zip(rows.row_mut::<u32>(token)) {
            let expert = expert as usize;
            let weight = p[expert] / divisor * weighting.scale(expert);
            *row = next_rows[expert];
            next_rows[expert] += 1;
            (tokens[*row as usize], weights[*row as usize]) = (token as u32, weight);
            dense.inspect(|dense| dense.row_mut::<f32>(token)[expert] = weight);
        }
    }
    if let Some(counts) = counts {
        for (count, bounds) in vector::<f32>(counts).iter_mut().zip(starts.windows(2)) {
            let own = &tokens[bounds[0] as usize..bounds[1] as usize];
            *count = own.iter().map(|&token| weighting.multiplicity(token as usize)).sum();
        }
    }
}

pub(super) fn backward(cpu: &Cpu, op: RouteBackward) -> Result<()> {
    let Routing { probabilities, choices, rows, .. } = op.routing;
    let [probabilities, choices, rows, d_logits] =
        [probabilities, choices, rows, op.d_logits].map(RawMatrix::of);
    let [d_dense, terms] = [op.d_dense_weights, op.d_scale_terms].map(|tensor| tensor.map(RawMatrix::of));
    let (weighting, d_weights) = (Weighting::of(op.params), RawMatrix::of(op.d_weights).row::<f32>(0));
    let d_probabilities = op.d_probabilities.map(|tensor| RawMatrix::of(tensor).row::<f32>(0));
    cpu.threads.parallel_ranges(d_logits.rows, rows_per_task(WORK_PER_EXPERT * d_logits.cols), |_, tokens| {
        for token in tokens {
            let (p, chosen) = (probabilities.row::<f32>(token), choices.row::<u32>(token));
            let (d_logits, divisor) = (d_logits.row_mut::<f32>(token), weighting.divisor(p, chosen));
            // A softmax's backward pass is p · d_p - p · Σ p · d_p. Renormalising makes the weights a softmax over the
            // chosen logits alone.
            d_logits.fill(0.0);
            terms.inspect(|terms| terms.row_mut::<f32>(token).fill(0.0));
            let mut mean = 0.0;
            for (&expert, &row) in chosen.iter().zip(rows.row::<u32>(token)) {
                let expert = expert as usize;
                let d_weight =
                    d_weights[row as usize] + d_dense.map_or(0.0, |dense| dense.row::<f32>(token)[expert]);
                let d_scale = d_weight * p[expert] / divisor;
                terms.inspect(|terms| terms.row_mut::<f32>(token)[expert] = d_scale);
                d_logits[expert] = d_scale * weighting.scale(expert);
                mean += d_logits[expert];
            }
            if weighting.renormalize {
                chosen
                    .iter()
                    .for_each(|&expert| d_logits[expert as usize] -= p[expert as usize] / divisor * mean);
            } else {
                d_logits.iter_mut().zip(p).for_each(|(d, p)| *d -= p * mean);
            }
            if let Some(d_p) = d_probabilities {
                let mean: f32 = p.iter().zip(d_p).map(|(p, d_p)| p * d_p).sum();
                for (d, (p, d_p)) in d_logits.iter_mut().zip(p.iter().zip(d_p)) {
                    *d += weighting.multiplicity(token) * p * (d_p - mean);
                }
            }
        }
    })
}

pub(super) fn combine_rows(cpu: &Cpu, op: CombineRows) -> Result<()> {
    let isa = cpu.isa;
    let [x, rows, out] = [op.x, op.rows, op.out].map(RawMatrix::of);
    let addend = op.addend.map(RawMatrix::of);
    cpu.threads.parallel_ranges(out.rows, rows_per_task(rows.cols * out.cols), |_, tokens| {
        vectorised!(isa, V => for token in tokens {
            let own = rows.row::<u32>(token).iter().map(|&row| row as usize);
            sum_into::<V>(x, own, optional_row(addend, token), out.raw_row(token));
        });
    })
}

#[cfg(test)]
mod tests {
    use super::choose;

    #[test]
    fn logits_that_are_not_finite_still_choose_distinct_experts() {
        let mut chosen = [9; 4];
        choose(&[f32::NAN, f32::NEG_INFINITY, 1.0, f32::NAN, f32::INFINITY], &mut chosen);
        assert_eq!(chosen, [4, 2, 0, 1]);
    }
}
