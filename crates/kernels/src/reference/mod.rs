//! Every operation in plain f64 loops: the definition that the fast back ends are tested against.

mod attention;

use anyhow::Result;
use half::bf16;

use crate::dropout::Mask;
use crate::host::{RawMatrix, bytes_of};
use crate::{
    Activation, AdamW, Arena, Attention, Backend, Dropout, Dtype, Gradient, HostMemory, Matmul, Norm,
    NormGradients, NormKind, Qkv, RowGroups, Tensor,
};

pub struct Reference(Arena);

impl Default for Reference {
    fn default() -> Self {
        Self(HostMemory::arena())
    }
}

fn get(tensor: &Tensor, row: usize, col: usize) -> f64 {
    let grid = RawMatrix::of(tensor);
    match tensor.dtype() {
        Dtype::F32 => grid.row::<f32>(row)[col].into(),
        Dtype::Bf16 => grid.row::<bf16>(row)[col].into(),
        Dtype::U32 => grid.row::<u32>(row)[col].into(),
    }
}

fn get_or(default: f64, tensor: Option<&Tensor>, row: usize, col: usize) -> f64 {
    tensor.map_or(default, |tensor| get(tensor, row, col))
}

fn index(vector: &Tensor, i: usize) -> usize {
    get(vector, 0, i) as usize
}

fn set(tensor: &Tensor, row: usize, col: usize, value: f64) {
    match tensor.dtype() {
        Dtype::Bf16 => RawMatrix::of(tensor).row_mut(row)[col] = bf16::from_f32(value as f32),
        _ => RawMatrix::of(tensor).row_mut(row)[col] = value as f32,
    }
}

fn elements(tensor: &Tensor) -> impl Iterator<Item = (usize, usize)> + use<> {
    let (rows, cols) = tensor.shape();
    (0..rows).flat_map(move |row| (0..cols).map(move |col| (row, col)))
}

fn fill(out: &Tensor, value: impl Fn(usize, usize) -> f64) -> Result<()> {
    elements(out).for_each(|(row, col)| set(out, row, col, value(row, col)));
    Ok(())
}

fn sum(count: usize, term: impl Fn(usize) -> f64) -> f64 {
    (0..count).map(term).sum()
}

fn fill_gradient(out: Option<&Gradient>, value: impl Fn(usize) -> f64) -> Result<()> {
    out.map_or(Ok(()), |out| fill(&out.tensor, |_, col| value(col) + get_or(0.0, out.addend(), 0, col)))
}

fn dropout_factor(dropout: Option<Dropout>, token: usize, head: usize, element: usize) -> f64 {
    dropout.map_or(1.0, |Dropout { rate, site, token_keys }| {
        Mask::new(rate, site, RawMatrix::of(token_keys).row(token), head).factor(element as u32).into()
    })
}

/// f(x) and f'(x).
fn activation(f: Activation, x: f64) -> (f64, f64) {
    use std::f64::consts::{FRAC_1_SQRT_2, PI};
    // Each is x · gate(x).
    let (gate, d_gate) = match f {
        Activation::Relu => (f64::from(x > 0.0), 0.0),
        Activation::Gelu => {
            ((1.0 + libm::erf(x * FRAC_1_SQRT_2)) / 2.0, (-x * x / 2.0).exp() / (2.0 * PI).sqrt())
        }
        Activation::GeluTanh => {
            let c = (2.0 / PI).sqrt();
            let tanh = (c * (x + 0.044715 * x.powi(3))).tanh();
            ((1.0 + tanh) / 2.0, (1.0 - tanh * tanh) * c * (1.0 + 3.0 * 0.044715 * x * x) / 2.0)
        }
        Activation::Silu => {
            let sigmoid = 1.0 / (1.0 + (-x).exp());
            (sigmoid, sigmoid * (1.0 - sigmoid))
        }
    };
    (x * gate, gate + x * d_gate)
}

fn log_sum_exp(values: &[f64]) -> f64 {
    let largest = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    largest + values.iter().map(|value| (value - largest).exp()).sum::<f64>().ln()
}

impl Backend for Reference {
    fn describe(&self) -> String {
        "plain loops".into()
    }

    fn allocate(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        self.0.allocate(rows, cols, dtype)
    }

    fn peak_bytes(&self) -> usize {
        self.0.peak_bytes()
    }

    fn upload(&self, bytes: &[u8], to: &Tensor) -> Result<()> {
        bytes_of(to).copy_from_slice(bytes);
        Ok(())
    }

    fn download(&self, from: &Tensor, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(bytes_of(from));
        Ok(())
    }

    fn zero(&self, out: &Tensor) -> Result<()> {
        fill(out, |_, _| 0.0)
    }

    fn matmul(&self, product: Matmul, out: &Tensor) -> Result<()> {
        let (_, _, k) = product.dimensions(out);
        let Matmul { a, transpose_a, b, transpose_b, scale, bias, addend } = product;
        let at = |t, flip, row, col| if flip { get(t, col, row) } else { get(t, row, col) };
        fill(out, |i, j| {
            let dot = sum(k, |p| at(a, transpose_a, i, p) * at(b, transpose_b, p, j));
            f64::from(scale) * dot + get_or(0.0, bias, 0, j) + get_or(0.0, addend, i, j)
        })
    }

    fn combine(
        &self,
        x: &Tensor,
        dropout: Option<Dropout>,
        addend: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        fill(out, |i, j| get(x, i, j) * dropout_factor(dropout, i, 0, j) + get_or(0.0, addend, i, j))
    }

    fn sum_rows(&self, x: &Tensor, out: &Gradient) -> Result<()> {
        fill_gradient(Some(out), |j| sum(x.rows(), |i| get(x, i, j)))
    }

    fn gather_rows(
        &self,
        table: &Tensor,
        rows: &Tensor,
        addend: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        fill(out, |i, j| get(table, index(rows, i), j) + get_or(0.0, addend, i, j))
    }

    fn scatter_rows(&self, x: &Tensor, groups: &RowGroups, table: &Tensor) -> Result<()> {
        for group in 0..groups.rows.len() {
            let (row, start) = (index(&groups.rows, group), index(&groups.starts, group));
            let size = index(&groups.starts, group + 1) - start;
            fill(&table.row_range(row..row + 1), |_, j| {
                get(table, row, j) + sum(size, |i| get(x, index(&groups.members, start + i), j))
            })?;
        }
        Ok(())
    }

    fn norm(&self, norm: Norm, x: &Tensor, out: &Tensor, stats: &Tensor) -> Result<()> {
        let average = |term: &dyn Fn(usize) -> f64| sum(x.cols(), term) / x.cols() as f64;
        for i in 0..x.rows() {
            let mean = if norm.kind == NormKind::Layer { average(&|j| get(x, i, j)) } else { 0.0 };
            let variance = average(&|j| (get(x, i, j) - mean).powi(2));
            set(stats, i, 0, mean);
            set(stats, i, 1, 1.0 / (variance + f64::from(norm.epsilon)).sqrt());
        }
        fill(out, |i, j| {
            let normed = (get(x, i, j) - get(stats, i, 0)) * get(stats, i, 1);
            normed * get_or(1.0, norm.weight, 0, j) + get_or(0.0, norm.bias, 0, j)
        })
    }

    fn norm_backward(
        &self,
        norm: Norm,
        x: &Tensor,
        stats: &Tensor,
        d_out: &Tensor,
        to: NormGradients,
    ) -> Result<()> {
        let (rows, width) = x.shape();
        let normed = |i, j| (get(x, i, j) - get(stats, i, 0)) * get(stats, i, 1);
        let d_normed = |i, j| get(d_out, i, j) * get_or(1.0, norm.weight, 0, j);
        fill_gradient(to.d_weight, |j| sum(rows, |i| get(d_out, i, j) * normed(i, j)))?;
        fill_gradient(to.d_bias, |j| sum(rows, |i| get(d_out, i, j)))?;
        for i in 0..rows {
            let along = sum(width, |j| d_normed(i, j) * normed(i, j)) / width as f64;
            let mean = if norm.kind == NormKind::Layer {
                sum(width, |j| d_normed(i, j)) / width as f64
            } else {
                0.0
            };
            fill(&to.d_x.row_range(i..i + 1), |_, j| {
                (d_normed(i, j) - mean - normed(i, j) * along) * get(stats, i, 1)
                    + get_or(0.0, to.addend, i, j)
            })?;
        }
        Ok(())
    }

    fn activate(&self, f: Activation, x: &Tensor, up: Option<&Tensor>, out: &Tensor) -> Result<()> {
        fill(out, |i, j| activation(f, get(x, i, j)).0 * get_or(1.0, up, i, j))
    }

    fn activate_backward(
        &self,
        f: Activation,
        x: &Tensor,
        up: Option<&Tensor>,
        d_out: &Tensor,
    ) -> Result<()> {
        for (i, j) in elements(x) {
            let ((value, slope), factor, d) =
                (activation(f, get(x, i, j)), get_or(1.0, up, i, j), get(d_out, i, j));
            set(x, i, j, d * factor * slope);
            up.inspect(|up| set(up, i, j, d * value));
            set(d_out, i, j, value * factor);
        }
        Ok(())
    }

    fn rotate(&self, x: &Tensor, table: &Tensor, positions: &Tensor, backward: bool) -> Result<()> {
        let (head_dim, half) = (table.cols(), table.cols() / 2);
        for (token, j) in elements(x).filter(|(_, j)| j % head_dim < half) {
            let angle = |offset| get(table, index(positions, token), j % head_dim + offset);
            let (cos, sin) = (angle(0), if backward { -angle(half) } else { angle(half) });
            let (first, second) = (get(x, token, j), get(x, token, j + half));
            set(x, token, j, first * cos - second * sin);
            set(x, token, j + half, second * cos + first * sin);
        }
        Ok(())
    }

    fn attention(&self, attention: Attention, qkv: &Qkv, out: &Tensor, stats: &Tensor) -> Result<()> {
        attention::forward(attention, qkv, out, stats);
        Ok(())
    }

    fn attention_backward(
        &self,
        attention: Attention,
        qkv: &Qkv,
        _out: &Tensor,
        _stats: &Tensor,
        d_out: &Tensor,
        d_qkv: &Qkv,
    ) -> Result<()> {
        attention::backward(attention, qkv, d_out, d_qkv)
    }

    fn cross_entropy(
        &self,
        logits: &Tensor,
        targets: &Tensor,
        gradient_scale: Option<f32>,
        stats: &Tensor,
    ) -> Result<()> {
        for i in 0..logits.rows() {
            let row: Vec<f64> = (0..logits.cols()).map(|j| get(logits, i, j)).collect();
            let (target, log_total) = (index(targets, i), log_sum_exp(&row));
            let probability = |j: usize| (row[j] - log_total).exp();
            let best = (0..row.len()).fold(0, |best, j| if row[j] > row[best] { j } else { best });
            set(stats, i, 0, log_total - row[target]);
            set(stats, i, 1, f64::from(best == target));
            set(stats, i, 2, sum(row.len(), |j| probability(j) * (log_total - row[j])));
            if let Some(scale) = gradient_scale {
                fill(&logits.row_range(i..i + 1), |_, j| {
                    (probability(j) - f64::from(j == target)) * f64::from(scale)
                })?;
            }
        }
        Ok(())
    }

    fn sum_squares(&self, x: &Tensor, out: &Tensor) -> Result<()> {
        fill(out, |_, _| sum(x.len(), |j| get(x, 0, j).powi(2)))
    }

    fn adamw(
        &self,
        update: AdamW,
        gradient: &Tensor,
        weights: &Tensor,
        [m, v]: [&Tensor; 2],
        copy: Option<&Tensor>,
    ) -> Result<()> {
        let g = |j| get(gradient, 0, j) * f64::from(update.clip);
        fill(m, |_, j| get(m, 0, j) + (g(j) - get(m, 0, j)) * f64::from(update.one_minus_beta1))?;
        fill(v, |_, j| get(v, 0, j) + (g(j) * g(j) - get(v, 0, j)) * f64::from(update.one_minus_beta2))?;
        fill(weights, |_, j| {
            let spread =
                get(v, 0, j).sqrt() * f64::from(update.variance_correction) + f64::from(update.epsilon);
            get(weights, 0, j) * f64::from(update.decay) - f64::from(update.step_size) * get(m, 0, j) / spread
        })?;
        copy.map_or(Ok(()), |copy| self.combine(weights, None, None, copy))
    }
}
