//! The router of a mixture of experts: it chooses each token's experts, and sorts the choices by expert.
//!
//! A choice becomes a row of the experts' operands, so there are always tokens · top_k rows. Only the device knows
//! which of them are whose, and the host never needs to.

use std::ops::Range;

use anyhow::Result;

use super::support::check;
use super::support::scalar::{fill, get, get_or, index, log_sum_exp, set, sum};
use super::{Case, Fixture, GatherRows, Operation};
use crate::{Backend, Dtype, Tensor};

/// Where each token goes. The order of one expert's rows is the back end's own, and the same each time.
#[derive(Clone, Debug)]
pub struct Routing {
    /// The softmax over all experts, fp32 [tokens, experts].
    pub probabilities: Tensor,
    /// Each token's experts, the most probable first: U32 [tokens, top_k].
    pub choices: Tensor,
    /// The row of each of those choices, U32 [tokens, top_k].
    pub rows: Tensor,
    /// Each row's token, U32 [1, rows].
    pub tokens: Tensor,
    /// Each row's factor in its token's sum, fp32 [1, rows].
    pub weights: Tensor,
    /// Each expert's first row, and then the number of rows: U32 [1, experts + 1].
    pub starts: Tensor,
}

impl Routing {
    pub fn allocate(device: &dyn Backend, tokens: usize, experts: usize, top_k: usize) -> Result<Self> {
        Ok(Self {
            probabilities: device.allocate(tokens, experts, Dtype::F32)?,
            choices: device.allocate(tokens, top_k, Dtype::U32)?,
            rows: device.allocate(tokens, top_k, Dtype::U32)?,
            tokens: device.allocate(1, tokens * top_k, Dtype::U32)?,
            weights: device.allocate(1, tokens * top_k, Dtype::F32)?,
            starts: device.allocate(1, experts + 1, Dtype::U32)?,
        })
    }

    pub fn experts(&self) -> usize {
        self.probabilities.cols()
    }

    /// Returns the rows of these experts.
    pub fn group(&self, experts: Range<usize>) -> ExpertGroup {
        ExpertGroup {
            starts: self.starts.col_range(experts.start..experts.end + 1),
            even_rows: self.tokens.len() * experts.len() / self.experts(),
        }
    }
}

/// Some consecutive experts. An operation that is given them reads and writes only their rows.
#[derive(Clone, Debug)]
pub struct ExpertGroup {
    /// Each expert's first row, and then the end of the last one's: U32 [1, experts + 1].
    pub starts: Tensor,
    /// The number of their rows if routing is even, which is all that a cost model can go by.
    pub even_rows: usize,
}

impl ExpertGroup {
    pub fn experts(&self) -> usize {
        self.starts.len() - 1
    }

    pub(super) fn check(&self) {
        check::indices("starts", &self.starts, self.starts.len());
        assert!(self.experts() > 0, "a group has no expert");
    }

    /// Yields each expert's rows, if the group is in host memory.
    pub(crate) fn rows_on_host(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        (0..self.experts()).map(|expert| index(&self.starts, expert)..index(&self.starts, expert + 1))
    }

    /// Returns the rows of all its experts, if the group is in host memory.
    pub(crate) fn all_rows_on_host(&self) -> Range<usize> {
        index(&self.starts, 0)..index(&self.starts, self.experts())
    }
}

/// How a choice's probability p becomes its weight: p, perhaps over the sum of the token's chosen ones, times a scale.
#[derive(Clone, Copy)]
pub struct RouterParams<'a> {
    pub renormalize: bool,
    /// fp32 [1, experts]
    pub expert_scales: Option<&'a Tensor>,
    /// How often each token counts in the statistics of a load-balancing loss, if not once: fp32 [1, tokens].
    pub multiplicities: Option<&'a Tensor>,
}

/// Chooses the `top_k` largest logits of each token. Of equal ones it takes the first, and NaN counts as the least.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub params: RouterParams<'a>,
    /// fp32 [tokens, experts]
    pub logits: &'a Tensor,
    pub out: &'a Routing,
    /// For each expert, the sum of the multiplicities of the tokens that choose it: fp32 [1, experts].
    pub counts: Option<&'a Tensor>,
    /// Each token's probabilities times its multiplicity, fp32 [tokens, experts].
    pub weighted_probabilities: Option<&'a Tensor>,
    /// The weights again, fp32 [tokens, experts], with zeros for the experts that are not chosen.
    pub dense_weights: Option<&'a Tensor>,
}

/// The backward pass of [`Route`]. All of its floats are fp32.
#[derive(Clone, Copy)]
pub struct RouteBackward<'a> {
    pub params: RouterParams<'a>,
    pub routing: &'a Routing,
    /// [1, rows]
    pub d_weights: &'a Tensor,
    /// [tokens, experts]
    pub d_dense_weights: Option<&'a Tensor>,
    /// The gradient of every token's weighted probabilities, [1, experts], as a load-balancing loss gives it.
    pub d_probabilities: Option<&'a Tensor>,
    /// The result, [tokens, experts].
    pub d_logits: &'a Tensor,
    /// Each token's part of the gradient of `expert_scales`, [tokens, experts].
    pub d_scale_terms: Option<&'a Tensor>,
}

/// `out[t] = Σ x[rows[t, j]] + addend[t]`: the backward pass of gathering each row's token.
#[derive(Clone, Copy)]
pub struct CombineRows<'a> {
    /// [tokens · top_k, cols]
    pub x: &'a Tensor,
    /// U32 [tokens, top_k]
    pub rows: &'a Tensor,
    pub addend: Option<&'a Tensor>,
    /// The result, [tokens, cols]. It may be `addend` itself.
    pub out: &'a Tensor,
}

impl RouterParams<'_> {
    fn check(&self, routing: &Routing) {
        let ((tokens, experts), top_k) = (routing.probabilities.shape(), routing.choices.cols());
        assert!((1..=experts).contains(&top_k), "a token cannot choose {top_k} of {experts} experts");
        check::typed("expert_scales", self.expert_scales, (1, experts), Dtype::F32);
        check::typed("multiplicities", self.multiplicities, (1, tokens), Dtype::F32);
        check::typed("probabilities", &routing.probabilities, (tokens, experts), Dtype::F32);
        check::typed("choices", &routing.choices, (tokens, top_k), Dtype::U32);
        check::typed("rows", &routing.rows, (tokens, top_k), Dtype::U32);
        check::indices("tokens", &routing.tokens, tokens * top_k);
        check::typed("weights", &routing.weights, (1, tokens * top_k), Dtype::F32);
        check::indices("starts", &routing.starts, experts + 1);
    }

    fn multiplicity(&self, token: usize) -> f64 {
        get_or(1.0, self.multiplicities, 0, token)
    }

    /// Returns the experts that a token has chosen, and what their probabilities are divided by.
    fn chosen(&self, routing: &Routing, token: usize) -> (Vec<usize>, f64) {
        let chosen =
            Vec::from_iter((0..routing.choices.cols()).map(|j| get(&routing.choices, token, j) as usize));
        let total = chosen.iter().map(|&expert| get(&routing.probabilities, token, expert)).sum();
        (chosen, if self.renormalize { total } else { 1.0 })
    }
}

impl Operation for Route<'_> {
    fn label(&self) -> &'static str {
        "routing"
    }

    fn check(&self) {
        let shape = self.out.probabilities.shape();
        self.params.check(self.out);
        check::typed("logits", self.logits, shape, Dtype::F32);
        check::typed("counts", self.counts, (1, shape.1), Dtype::F32);
        check::typed("weighted_probabilities", self.weighted_probabilities, shape, Dtype::F32);
        check::typed("dense_weights", self.dense_weights, shape, Dtype::F32);
    }

    fn reference(&self) {
        let Self { params, logits, out, counts, weighted_probabilities, dense_weights } = *self;
        let (tokens, experts) = logits.shape();
        for token in 0..tokens {
            let row = Vec::from_iter((0..experts).map(|expert| get(logits, token, expert)));
            let lse = log_sum_exp(&row);
            fill(&out.probabilities.row_range(token..token + 1), |_, expert| (row[expert] - lse).exp());
            let mut order = Vec::from_iter(0..experts);
            order.sort_by(|&a, &b| (row[b].max(f64::MIN) + 0.0).total_cmp(&(row[a].max(f64::MIN) + 0.0)));
            fill(&out.choices.row_range(token..token + 1), |_, j| order[j] as f64);
        }
        if let Some(weighted) = weighted_probabilities {
            fill(weighted, |token, expert| {
                params.multiplicity(token) * get(&out.probabilities, token, expert)
            });
        }
        dense_weights.inspect(|dense| fill(dense, |_, _| 0.0));
        let mut row = 0;
        for expert in 0..experts {
            set(&out.starts, 0, expert, row as f64);
            for token in 0..tokens {
                let (chosen, divisor) = params.chosen(out, token);
                let Some(j) = chosen.iter().position(|&chosen| chosen == expert) else { continue };
                let scale = get_or(1.0, params.expert_scales, 0, expert);
                let weight = get(&out.probabilities, token, expert) / divisor * scale;
                set(&out.rows, token, j, row as f64);
                set(&out.tokens, 0, row, token as f64);
                set(&out.weights, 0, row, weight);
                dense_weights.inspect(|dense| set(dense, token, expert, weight));
                row += 1;
            }
            let own_rows = index(&out.starts, expert)..row;
            let count = own_rows.map(|row| params.multiplicity(index(&out.tokens, row))).sum();
            counts.inspect(|counts| set(counts, 0, expert, count));
        }
        set(&out.starts, 0, experts, row as f64);
    }
}

impl Operation for RouteBackward<'_> {
    fn label(&self) -> &'static str {
        "routing"
    }

    fn check(&self) {
        let shape = self.routing.probabilities.shape();
        self.params.check(self.routing);
        check::typed("d_weights", self.d_weights, self.routing.weights.shape(), Dtype::F32);
        check::typed("d_dense_weights", self.d_dense_weights, shape, Dtype::F32);
        check::typed("d_probabilities", self.d_probabilities, (1, shape.1), Dtype::F32);
        check::typed("d_logits", self.d_logits, shape, Dtype::F32);
        check::typed("d_scale_terms", self.d_scale_terms, shape, Dtype::F32);
    }

    fn reference(&self) {
        let Self { params, routing, d_weights, d_dense_weights, d_probabilities, d_logits, d_scale_terms } =
            *self;
        let (tokens, experts) = d_logits.shape();
        d_scale_terms.inspect(|terms| fill(terms, |_, _| 0.0));
        for token in 0..tokens {
            let p = |expert| get(&routing.probabilities, token, expert);
            let (chosen, divisor) = params.chosen(routing, token);
            let from_balancing =
                |expert| params.multiplicity(token) * get_or(0.0, d_probabilities, 0, expert);
            let mut d_p = Vec::from_iter((0..experts).map(from_balancing));
            let mut d_divisor = 0.0;
            for (j, &expert) in chosen.iter().enumerate() {
                let row = get(&routing.rows, token, j) as usize;
                let d_weight = get(d_weights, 0, row) + get_or(0.0, d_dense_weights, token, expert);
                d_scale_terms.inspect(|terms| set(terms, token, expert, d_weight * p(expert) / divisor));
                let d_share = d_weight * get_or(1.0, params.expert_scales, 0, expert);
                d_p[expert] += d_share / divisor;
                d_divisor -= d_share * p(expert) / (divisor * divisor);
            }
            if params.renormalize {
                chosen.iter().for_each(|&expert| d_p[expert] += d_divisor);
            }
            let mean = sum(experts, |expert| p(expert) * d_p[expert]);
            fill(&d_logits.row_range(token..token + 1), |_, expert| p(expert) * (d_p[expert] - mean));
        }
    }
}

impl Operation for CombineRows<'_> {
    fn label(&self) -> &'static str {
        "lookups"
    }

    fn check(&self) {
        let shape = (self.rows.rows(), self.x.cols());
        check::typed("rows", self.rows, self.rows.shape(), Dtype::U32);
        check::float("x", self.x, (self.rows.len(), shape.1));
        check::float("addend", self.addend, shape);
        check::float("out", self.out, shape);
    }

    fn reference(&self) {
        let Self { x, rows, addend, out } = *self;
        fill(out, |token, col| {
            sum(rows.cols(), |j| get(x, get(rows, token, j) as usize, col)) + get_or(0.0, addend, token, col)
        });
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "routing", run: case }];

/// No result depends on the order of an expert's rows.
fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let mut results = Vec::new();
    for (tokens, experts, top_k, renormalize, has_options, shares_tokens) in [
        (1, 1, 1, true, false, false),
        (3, 70, 35, true, false, true),
        (150, 9, 2, false, true, true),
        (37, 128, 8, true, true, false),
    ] {
        let (input, output) = (
            |rows| fixture.random(rows, experts, Dtype::F32),
            |rows| fixture.output(rows, experts, Dtype::F32),
        );
        // There are so few values that many logits tie.
        let logits =
            &fixture.filled(tokens, experts, Dtype::F32, || (9.0 * fixture.uniform()).round() / 3.0)?;
        let (scales, d_dense, d_probabilities) = (input(1)?, input(tokens)?, input(1)?);
        let (counts, weighted, dense, terms, d_logits) =
            (output(1)?, output(tokens)?, output(tokens)?, output(tokens)?, output(tokens)?);
        let multiplicities =
            fixture.filled(1, tokens, Dtype::F32, || (4.0 * fixture.uniform()).round() + 5.0)?;
        let if_shared = |tensor| shares_tokens.then_some(tensor);
        let optional = |tensor| has_options.then_some(tensor);
        let params = RouterParams {
            renormalize,
            expert_scales: optional(&scales),
            multiplicities: if_shared(&multiplicities),
        };
        let routing = &Routing::allocate(device, tokens, experts, top_k)?;
        device.run(Route {
            params,
            logits,
            out: routing,
            counts: Some(&counts),
            weighted_probabilities: if_shared(&weighted),
            dense_weights: optional(&dense),
        })?;
        device.run(RouteBackward {
            params,
            routing,
            d_weights: &routing.weights,
            d_dense_weights: optional(&d_dense),
            d_probabilities: optional(&d_probabilities),
            d_logits: &d_logits,
            d_scale_terms: optional(&terms),
        })?;
        results.extend([routing.probabilities.clone(), counts, d_logits]);
        results.extend([dense, terms].into_iter().filter(|_| has_options));
        results.extend(shares_tokens.then_some(weighted));

        for cols in [13, 24] {
            let table = &fixture.random(tokens, cols, dtype)?;
            let sorted = &fixture.output(tokens * top_k, cols, dtype)?;
            device.run(GatherRows { table, indices: &routing.tokens, addend: None, out: sorted })?;
            let (alone, summed) =
                (fixture.output(tokens, cols, dtype)?, fixture.random(tokens, cols, Dtype::F32)?);
            device.run(CombineRows { x: sorted, rows: &routing.rows, addend: None, out: &alone })?;
            device.run(CombineRows {
                x: sorted,
                rows: &routing.rows,
                addend: Some(&summed),
                out: &summed,
            })?;
            results.extend([alone, summed]);
        }
    }
    Ok(results)
}
