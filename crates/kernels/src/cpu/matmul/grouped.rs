//! Grouped GEMMs. A thread takes one expert's GEMM whole, unless that expert has too large a share of the rows.

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::Result;

use super::{Gemm, Operand, Output, Product, QuantizedOperand, Right, TASK_MIN_MULTIPLY_ADDS};
use crate::cpu::Cpu;
use crate::cpu::elementwise::sum_into;
use crate::cpu::simd::vectorised;
use crate::host::RawMatrix;
use crate::{GroupedMatmul, GroupedSumRows, GroupedWeightGradient};

/// No task is larger than a thread's share divided by this, so that the threads finish close together.
const TASKS_PER_THREAD: usize = 2;

pub(in crate::cpu) fn matmul(cpu: &Cpu, op: GroupedMatmul) -> Result<()> {
    let [x, weights, out] = [op.x, op.weights, op.out].map(RawMatrix::of);
    let (bias, height) = (op.bias.map(RawMatrix::of), weights.rows / op.group.experts());
    let right = |expert: usize| match op.format {
        Some(format) => {
            let shape = (out.cols, x.cols);
            Right::Quantized(QuantizedOperand::new(
                (op.weights, format),
                expert,
                shape,
                op.transpose,
                x.dtype,
            ))
        }
        None => Right::Dense(Operand {
            matrix: weights.with_rows(expert * height..(expert + 1) * height),
            depth_along_rows: op.transpose,
        }),
    };
    let product = |(expert, rows): (usize, Range<usize>)| {
        let matrix = out.with_rows(rows.clone());
        let bias = bias.map(|bias| bias.with_rows(expert..expert + 1));
        Product {
            left: Operand::rows_of(x.with_rows(rows)),
            right: right(expert),
            output: Output { matrix, scale: op.scale, bias, addend: op.accumulate.then_some(matrix) },
        }
    };
    let products = op.group.rows_on_host().enumerate().filter(|(_, rows)| !rows.is_empty()).map(product);
    run_all(cpu, Gemm::new(cpu.isa, x.dtype), products.collect())
}

pub(in crate::cpu) fn weight_gradient(cpu: &Cpu, op: GroupedWeightGradient) -> Result<()> {
    let [a, b, out] = [op.a, op.b, &op.out.tensor].map(RawMatrix::of);
    let mut products = Vec::new();
    for (expert, rows) in op.group.rows_on_host().enumerate() {
        let matrix = out.with_rows(expert * a.cols..(expert + 1) * a.cols);
        if !rows.is_empty() {
            products.push(Product {
                left: Operand::columns_of(a.with_rows(rows.clone())),
                right: Right::Dense(Operand::columns_of(b.with_rows(rows))),
                output: Output {
                    matrix,
                    scale: op.scale,
                    bias: None,
                    addend: op.out.accumulate.then_some(matrix),
                },
            });
        } else if !op.out.accumulate {
            matrix.fill_zero();
        }
    }
    run_all(cpu, Gemm::new(cpu.isa, a.dtype), products)
}

fn run_all(cpu: &Cpu, gemm: Gemm, products: Vec<Product>) -> Result<()> {
    let (threads, block_bytes) = (cpu.threads.count(), cpu.right_block_bytes);
    let total: usize = products.iter().map(Product::multiply_adds).sum();
    let largest_task = total.div_ceil(threads * TASKS_PER_THREAD).max(TASK_MIN_MULTIPLY_ADDS);
    let parts =
        |product: &Product| product.split(product.multiply_adds().div_ceil(largest_task).min(threads));
    let mut tasks: Vec<Product> = products.iter().flat_map(parts).collect();
    tasks.sort_by_key(|task| Reverse(task.multiply_adds()));
    cpu.threads.parallel_for(tasks.len(), &|index| tasks[index].run(gemm, block_bytes))
}

pub(in crate::cpu) fn sum_rows(cpu: &Cpu, op: GroupedSumRows) -> Result<()> {
    let (isa, accumulate) = (cpu.isa, op.out.accumulate);
    let [x, out] = [op.x, &op.out.tensor].map(RawMatrix::of);
    let rows: Vec<_> = op.group.rows_on_host().collect();
    cpu.threads.parallel_ranges(rows.len(), 1, |expert, _| {
        let total = out.raw_row(expert);
        vectorised!(isa, V => sum_into::<V>(x, rows[expert].clone(), accumulate.then_some(total), total));
    })
}
