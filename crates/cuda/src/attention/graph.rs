//! Builds a cuDNN graph one operation at a time. All tensors have four axes.

use std::ptr;

use anyhow::Result;
use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use cudarc::cudnn::sys::cudnnDataType_t::{self as Data, *};
use cudarc::cudnn::sys::cudnnPointwiseMode_t::{self as Mode, *};
use cudarc::cudnn::sys::{
    cudnnBackendDescriptor_t, cudnnHandle_t, cudnnReduceTensorOp_t, cudnnRngDistribution_t,
};
use kernels::Tensor;

use super::descriptor::{Address, Descriptor, DescriptorStack, Executable, Target, Value};
use crate::api::Cudnn;
use crate::memory::pointer;

/// A graph is told that every tensor starts on a multiple of this many bytes.
pub(crate) const TENSOR_ALIGNMENT: usize = 16;

/// What a tensor of the graph stands for when the graph runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Q,
    K,
    V,
    Out,
    Lse,
    DOut,
    DQ,
    DK,
    DV,
    QLengths,
    KvLengths,
    QOffsets,
    KvOffsets,
    LseOffsets,
    Seed,
    RngOffset,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Given(Role),
    Scalar(f32),
    Integer(i32),
    /// Memory that only the graph uses, with this many bytes for each query.
    QueryScratch(usize),
    /// The same for each key.
    KeyScratch(usize),
    Virtual,
}

/// The queries and the keys for which the backward pass needs scratch.
#[derive(Clone, Copy)]
pub(crate) struct ScratchRows {
    pub(crate) queries: usize,
    pub(crate) keys: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) dims: [usize; 4],
    pub(super) strides: [usize; 4],
    /// Where each slot starts, in place of the first stride.
    pub(super) offsets: Option<Node>,
}

impl Layout {
    pub(super) fn dense(dims @ [_, heads, rows, cols]: [usize; 4]) -> Self {
        Self { dims, strides: [heads * rows * cols, rows * cols, cols, 1], offsets: None }
    }

    pub(super) fn transposed(mut self) -> Self {
        self.dims.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }
}

#[derive(Clone, Copy)]
pub(super) struct Node {
    raw: cudnnBackendDescriptor_t,
    dims: [usize; 4],
}

pub(super) struct Graph {
    api: &'static Cudnn,
    parts: DescriptorStack,
    operations: Vec<cudnnBackendDescriptor_t>,
    /// A tensor's id is its index here, plus one.
    sources: Vec<Source>,
}

impl Graph {
    pub(super) fn new(api: &'static Cudnn) -> Self {
        Self { api, parts: DescriptorStack::default(), operations: Vec::new(), sources: Vec::new() }
    }

    fn describe(
        &mut self,
        kind: Kind,
        attributes: &[(Name, &dyn Value)],
    ) -> Result<cudnnBackendDescriptor_t> {
        Ok(self.parts.keep(Descriptor::new(self.api, kind, attributes)?))
    }

    fn operate(&mut self, kind: Kind, attributes: &[(Name, &dyn Value)]) -> Result<()> {
        let operation = self.describe(kind, attributes)?;
        self.operations.push(operation);
        Ok(())
    }

    pub(super) fn tensor(&mut self, source: Source, data: Data, layout: Layout) -> Result<Node> {
        self.sources.push(source);
        let [dims, strides] = [layout.dims, layout.strides].map(|axes| axes.map(|axis| axis as i64).to_vec());
        let id = self.sources.len() as i64;
        let is_virtual = matches!(source, Source::Virtual);
        let by_value = matches!(source, Source::Scalar(_) | Source::Integer(_));
        let mut attributes = vec![
            (CUDNN_ATTR_TENSOR_DATA_TYPE, &data as &dyn Value),
            (CUDNN_ATTR_TENSOR_DIMENSIONS, &dims),
            (CUDNN_ATTR_TENSOR_STRIDES, &strides),
            (CUDNN_ATTR_TENSOR_UNIQUE_ID, &id),
            (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &(TENSOR_ALIGNMENT as i64)),
            (CUDNN_ATTR_TENSOR_IS_VIRTUAL, &is_virtual),
            (CUDNN_ATTR_TENSOR_IS_BY_VALUE, &by_value),
        ];
        attributes.extend(
            layout.offsets.as_ref().map(|node| (CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC, &node.raw as _)),
        );
        Ok(Node { raw: self.describe(CUDNN_BACKEND_TENSOR_DESCRIPTOR, &attributes)?, dims: layout.dims })
    }

    pub(super) fn vector(&mut self, role: Role, data: Data, len: usize) -> Result<Node> {
        self.tensor(Source::Given(role), data, Layout::dense([len, 1, 1, 1]))
    }

    pub(super) fn scalar(&mut self, value: f32) -> Result<Node> {
        self.tensor(Source::Scalar(value), CUDNN_DATA_FLOAT, Layout::dense([1; 4]))
    }

    pub(super) fn integer(&mut self, value: i32) -> Result<Node> {
        self.tensor(Source::Integer(value), CUDNN_DATA_INT32, Layout::dense([1; 4]))
    }

    pub(super) fn intermediate(&mut self, data: Data, dims: [usize; 4]) -> Result<Node> {
        self.tensor(Source::Virtual, data, Layout::dense(dims))
    }

    fn pointwise(
        &mut self,
        mode: Mode,
        math: Data,
        axis: Option<i64>,
        inputs: &[Node],
        out: Node,
    ) -> Result<Node> {
        let mut attributes =
            vec![(CUDNN_ATTR_POINTWISE_MODE, &mode as &dyn Value), (CUDNN_ATTR_POINTWISE_MATH_PREC, &math)];
        attributes.extend(axis.as_ref().map(|axis| (CUDNN_ATTR_POINTWISE_AXIS, axis as _)));
        let settings = self.describe(CUDNN_BACKEND_POINTWISE_DESCRIPTOR, &attributes)?;
        let mut attributes = vec![
            (CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, &settings as &dyn Value),
            (CUDNN_ATTR_OPERATION_POINTWISE_YDESC, &out.raw),
        ];
        let names = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        attributes.extend(names.into_iter().zip(inputs.iter().map(|input| &input.raw as _)));
        self.operate(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, &attributes).map(|()| out)
    }

    /// Adds an element-wise operation in fp32. The first input has the result's shape, and the others are broadcast.
    pub(super) fn map(&mut self, mode: Mode, inputs: &[Node]) -> Result<Node> {
        let out = self.intermediate(CUDNN_DATA_FLOAT, inputs[0].dims)?;
        self.map_into(mode, inputs, out)
    }

    pub(super) fn map_into(&mut self, mode: Mode, inputs: &[Node], out: Node) -> Result<Node> {
        self.pointwise(mode, CUDNN_DATA_FLOAT, None, inputs, out)
    }

    /// Like [`Self::map`], in 32-bit integers.
    pub(super) fn map_integers(&mut self, mode: Mode, a: Node, b: Node) -> Result<Node> {
        let out = self.intermediate(CUDNN_DATA_INT32, a.dims)?;
        self.pointwise(mode, CUDNN_DATA_INT32, None, &[a, b], out)
    }

    pub(super) fn test(&mut self, mode: Mode, a: Node, b: Node) -> Result<Node> {
        let out = self.intermediate(CUDNN_DATA_BOOLEAN, a.dims)?;
        self.pointwise(mode, CUDNN_DATA_BOOLEAN, None, &[a, b], out)
    }

    /// Returns the row and the column of each element of `x`.
    pub(super) fn positions(&mut self, x: Node, math: Data) -> Result<(Node, Node)> {
        let mut along = |axis| {
            let out = self.intermediate(CUDNN_DATA_INT32, x.dims)?;
            self.pointwise(CUDNN_POINTWISE_GEN_INDEX, math, Some(axis), &[x], out)
        };
        Ok((along(2)?, along(3)?))
    }

    /// `sizes` gives each slot's own m, n and k, where they are less than the tensors'.
    pub(super) fn matmul(&mut self, a: Node, b: Node, out: Node, sizes: [Option<Node>; 3]) -> Result<Node> {
        let settings = self
            .describe(CUDNN_BACKEND_MATMUL_DESCRIPTOR, &[(CUDNN_ATTR_MATMUL_COMP_TYPE, &CUDNN_DATA_FLOAT)])?;
        let mut attributes = vec![
            (CUDNN_ATTR_OPERATION_MATMUL_DESC, &settings as &dyn Value),
            (CUDNN_ATTR_OPERATION_MATMUL_ADESC, &a.raw),
            (CUDNN_ATTR_OPERATION_MATMUL_BDESC, &b.raw),
            (CUDNN_ATTR_OPERATION_MATMUL_CDESC, &out.raw),
        ];
        let names = [
            CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC,
            CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC,
            CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC,
        ];
        attributes.extend(
            names.into_iter().zip(&sizes).filter_map(|(name, size)| Some((name, &size.as_ref()?.raw as _))),
        );
        self.operate(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, &attributes).map(|()| out)
    }

    /// Reduces over the axes on which `out` is shorter.
    pub(super) fn reduce(&mut self, operator: cudnnReduceTensorOp_t, x: Node, out: Node) -> Result<Node> {
        let attributes = [
            (CUDNN_ATTR_REDUCTION_OPERATOR, &operator as _),
            (CUDNN_ATTR_REDUCTION_COMP_TYPE, &CUDNN_DATA_FLOAT as _),
        ];
        let settings = self.describe(CUDNN_BACKEND_REDUCTION_DESCRIPTOR, &attributes)?;
        let attributes = [
            (CUDNN_ATTR_OPERATION_REDUCTION_DESC, &settings as _),
            (CUDNN_ATTR_OPERATION_REDUCTION_XDESC, &x.raw as _),
            (CUDNN_ATTR_OPERATION_REDUCTION_YDESC, &out.raw as _),
        ];
        self.operate(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, &attributes).map(|()| out)
    }

    pub(super) fn reduce_rows(&mut self, operator: cudnnReduceTensorOp_t, x: Node) -> Result<Node> {
        let out = self.intermediate(CUDNN_DATA_FLOAT, [x.dims[0], x.dims[1], x.dims[2], 1])?;
        self.reduce(operator, x, out)
    }

    /// Views the elements of `x` as bf16, through another layout.
    pub(super) fn view(&mut self, x: Node, layout: Layout) -> Result<Node> {
        let out = self.tensor(Source::Virtual, CUDNN_DATA_BFLOAT16, layout)?;
        let attributes = [
            (CUDNN_ATTR_OPERATION_RESHAPE_XDESC, &x.raw as _),
            (CUDNN_ATTR_OPERATION_RESHAPE_YDESC, &out.raw as _),
        ];
        self.operate(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, &attributes).map(|()| out)
    }

    /// Draws ones with this `probability`, and otherwise zeros.
    pub(super) fn bernoulli(&mut self, dims: [usize; 4], probability: f32) -> Result<Node> {
        let attributes = [
            (CUDNN_ATTR_RNG_DISTRIBUTION, &cudnnRngDistribution_t::CUDNN_RNG_DISTRIBUTION_BERNOULLI as _),
            (CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY, &f64::from(probability) as _),
        ];
        let settings = self.describe(CUDNN_BACKEND_RNG_DESCRIPTOR, &attributes)?;
        let seed = self.vector(Role::Seed, CUDNN_DATA_INT64, 1)?;
        let rng_offset = self.vector(Role::RngOffset, CUDNN_DATA_INT64, 1)?;
        let out = self.intermediate(CUDNN_DATA_FLOAT, dims)?;
        let attributes = [
            (CUDNN_ATTR_OPERATION_RNG_DESC, &settings as _),
            (CUDNN_ATTR_OPERATION_RNG_YDESC, &out.raw as _),
            (CUDNN_ATTR_OPERATION_RNG_SEED, &seed.raw as _),
            (CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC, &rng_offset.raw as _),
        ];
        self.operate(CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR, &attributes).map(|()| out)
    }

    pub(super) fn compile(self, target: Target) -> Result<Compiled> {
        Ok(Compiled {
            executable: Executable::new(self.api, target, self.operations, self.parts)?,
            sources: self.sources,
        })
    }
}

pub(super) struct Compiled {
    executable: Executable,
    sources: Vec<Source>,
}

impl Compiled {
    /// `given` are the tensors that the graph describes. `allocate` takes bytes.
    pub(super) fn run(
        &self,
        handle: cudnnHandle_t,
        given: &[(Role, &Tensor)],
        scratch_rows: ScratchRows,
        allocate: impl Fn(usize) -> Result<Tensor>,
    ) -> Result<()> {
        let (mut operands, mut scratch) = (Vec::new(), Vec::new());
        let mut fresh = |bytes| {
            allocate(bytes).inspect(|tensor| scratch.push(tensor.clone())).map(|tensor| pointer(&tensor))
        };
        for (id, source) in (1..).zip(&self.sources) {
            let address = match source {
                Source::Virtual => continue,
                Source::Scalar(value) => ptr::from_ref(value).cast(),
                Source::Integer(value) => ptr::from_ref(value).cast(),
                Source::QueryScratch(bytes) => fresh(bytes * scratch_rows.queries)?.cast_const(),
                Source::KeyScratch(bytes) => fresh(bytes * scratch_rows.keys)?.cast_const(),
                Source::Given(role) => {
                    let found = given.iter().find(|(other, _)| other == role);
                    pointer(found.expect("a graph is given all of its tensors").1).cast_const()
                }
            };
            operands.push((id, Address(address)));
        }
        let workspace = Address(fresh(self.executable.workspace_bytes)?);
        // SAFETY: scalars lie on the host, and outlive the call; the rest are tensors of the GPU.
        unsafe { self.executable.run(handle, operands, workspace) }
    }
}
