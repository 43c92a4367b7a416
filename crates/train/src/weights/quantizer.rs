//! Quantises any part of a stored weight. The result depends only on the weight, and not on where the part starts.
//!
//! A quantised matrix is [out, in], however it is stored, and each expert's is quantised by itself.

use std::ops::Range;

use anyhow::{Context, Result};
use hub::{Weights, split_over_tensors};
use model::Parameter;
use quant::{BLOCK_4BIT, Format, NestedScales, Scale, Scheme};

use crate::weights::CHUNK;

/// Keeps what it has learnt of the last matrix, since the next part is likely to lie in the same.
#[derive(Default)]
pub(crate) struct Quantizer {
    nested: Option<(Key, NestedScales)>,
    whole: Option<(Key, Vec<u8>)>,
}

/// A tensor's name, and the index of a matrix in it.
type Key = (String, usize);
/// Reads elements of one matrix, from the given one on.
type Read<'a> = &'a dyn Fn(usize, &mut [f32]) -> Result<()>;

/// A stored tensor, and the parameter that says how to quantise it.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub(crate) weights: &'a Weights,
    pub(crate) name: &'a str,
    pub(crate) parameter: &'a Parameter,
    pub(crate) scheme: Scheme,
    pub(crate) format: Format,
}

impl Job<'_> {
    fn matrix_len(self) -> usize {
        self.parameter.elements() / self.parameter.matrices().0
    }

    fn read(self, matrix: usize, first: usize, values: &mut [f32]) -> Result<()> {
        self.weights.read(self.name, matrix * self.matrix_len() + first, values)
    }
}

impl Quantizer {
    /// Writes the super-blocks of `elements`, the first of which starts one.
    pub(crate) fn quantize(&mut self, job: Job, elements: Range<usize>, stored: &mut [u8]) -> Result<()> {
        let bytes = |range: Range<usize>| job.format.bytes(range.start)..job.format.bytes(range.end);
        for (matrix, start, range) in split_over_tensors(job.matrix_len(), elements.start, elements.len()) {
            let (own, stored) = (start..start + range.len(), &mut stored[bytes(range)]);
            if job.parameter.fan_in_fan_out {
                stored.copy_from_slice(&self.whole(job, matrix)?[bytes(own)]);
            } else {
                self.quantize_part(
                    job,
                    matrix,
                    &|first, values| job.read(matrix, first, values),
                    own,
                    stored,
                )?;
            }
        }
        Ok(())
    }

    /// Fills `values` with the elements from `first` on, in their stored order, as they are once they are quantised.
    pub(crate) fn read_decoded(&mut self, job: Job, first: usize, values: &mut [f32]) -> Result<()> {
        let (_, [outputs, inputs]) = job.parameter.matrices();
        for (matrix, start, range) in split_over_tensors(job.matrix_len(), first, values.len()) {
            let stored = self.whole(job, matrix)?;
            if !job.parameter.fan_in_fan_out {
                job.format.decode(stored, start, &mut values[range]);
                continue;
            }
            for (value, element) in values[range].iter_mut().zip(start..) {
                job.format.decode(
                    stored,
                    element % outputs * inputs + element / outputs,
                    std::slice::from_mut(value),
                );
            }
        }
        Ok(())
    }

    /// Returns the super-blocks of one matrix.
    fn whole(&mut self, job: Job, matrix: usize) -> Result<&[u8]> {
        let (key, len) = ((job.name.to_owned(), matrix), job.matrix_len());
        if let Some(known) = self.whole.take().filter(|(known, _)| *known == key) {
            return Ok(&self.whole.insert(known).1);
        }
        let transposed = job.parameter.fan_in_fan_out.then(|| read_transposed(job, matrix)).transpose()?;
        let read = |first: usize, values: &mut [f32]| {
            let Some(transposed) = &transposed else { return job.read(matrix, first, values) };
            values.copy_from_slice(&transposed[first..first + values.len()]);
            Ok(())
        };
        let mut stored = vec![0; job.format.bytes(len)];
        for (first, part) in (0..len).step_by(CHUNK).zip(stored.chunks_mut(job.format.bytes(CHUNK))) {
            self.quantize_part(job, matrix, &read, first..len.min(first + CHUNK), part)?;
        }
        Ok(&self.whole.insert((key, stored)).1)
    }

    fn quantize_part(
        &mut self,
        job: Job,
        matrix: usize,
        read: Read,
        elements: Range<usize>,
        stored: &mut [u8],
    ) -> Result<()> {
        let Scheme::FourBit { codebook, nested } = job.scheme else {
            return quantize_rows(job, read, elements, stored);
        };
        let mut values = vec![0.0; elements.len()];
        read(elements.start, &mut values)?;
        let scales = quant::block_absmax(&values).with_context(|| cannot_quantize(job))?;
        let nested = if nested { Some(self.nested(job, matrix, read)?) } else { None };
        let scale_at = |index: usize| match nested {
            Some(nested) => nested.of_block((elements.start + index) / BLOCK_4BIT),
            None => Scale::Float(scales[index / BLOCK_4BIT]),
        };
        job.format.pack(&quant::quantize_4bit(codebook, &values, &scales), scale_at, stored);
        Ok(())
    }

    /// Nested scales depend on the whole matrix, so a rank reads all of one that it holds a part of.
    fn nested(&mut self, job: Job, matrix: usize, read: Read) -> Result<&NestedScales> {
        let (key, len) = ((job.name.to_owned(), matrix), job.matrix_len());
        if let Some(known) = self.nested.take().filter(|(known, _)| *known == key) {
            return Ok(&self.nested.insert(known).1);
        }
        let (mut scales, mut buffer) = (Vec::new(), vec![0.0; CHUNK.min(len)]);
        for first in (0..len).step_by(CHUNK) {
            let values = &mut buffer[..CHUNK.min(len - first)];
            read(first, values)?;
            scales.extend(quant::block_absmax(values).with_context(|| cannot_quantize(job))?);
        }
        Ok(&self.nested.insert((key, NestedScales::new(scales))).1)
    }
}

/// An int8 scale depends on the whole row, so the rows that `elements` cut are read whole.
fn quantize_rows(job: Job, read: Read, elements: Range<usize>, stored: &mut [u8]) -> Result<()> {
    let (_, [_, inputs]) = job.parameter.matrices();
    let skipped = elements.start % inputs;
    let mut values = vec![0.0; (skipped + elements.len()).next_multiple_of(inputs)];
    read(elements.start - skipped, &mut values)?;
    let (codes, absmax) = quant::quantize_int8(&values, inputs).with_context(|| cannot_quantize(job))?;
    let scale_at = |index: usize| Scale::of_int8(absmax[(skipped + index) / inputs]);
    job.format.pack(&codes[skipped..][..elements.len()], scale_at, stored);
    Ok(())
}

/// Returns a matrix that is stored [in, out] as [out, in].
fn read_transposed(job: Job, matrix: usize) -> Result<Vec<f32>> {
    /// This many rows fill a cache line of each of the result's.
    const ROWS_AT_ONCE: usize = 16;
    let (_, [outputs, inputs]) = job.parameter.matrices();
    let (mut transposed, mut buffer) = (vec![0.0; outputs * inputs], vec![0.0; ROWS_AT_ONCE * outputs]);
    for first in (0..inputs).step_by(ROWS_AT_ONCE) {
        let rows = &mut buffer[..ROWS_AT_ONCE.min(inputs - first) * outputs];
        job.read(matrix, first * outputs, rows)?;
        for (output, to) in transposed.chunks_mut(inputs).enumerate() {
            to[first..]
                .iter_mut()
                .zip(rows[output..].iter().step_by(outputs))
                .for_each(|(to, from)| *to = *from);
        }
    }
    Ok(transposed)
}

fn cannot_quantize(job: Job) -> String {
    format!("cannot quantise `{}`", job.name)
}
