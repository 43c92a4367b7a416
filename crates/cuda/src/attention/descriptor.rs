//! Wraps cuDNN's backend API, in which everything is a descriptor that is given attributes and then finalised.

use std::ffi::{CStr, c_void};
use std::ptr;

use anyhow::{Context, Result, anyhow};
use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as Type, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use cudarc::cudnn::sys::{
    cudnnBackendDescriptor_t, cudnnBackendHeurMode_t, cudnnDataType_t, cudnnHandle_t, cudnnPointwiseMode_t,
    cudnnReduceTensorOp_t, cudnnRngDistribution_t,
};

use crate::api::{Cudnn, out_param};

/// This many engines are tried, in the order that cuDNN's heuristics give.
const CANDIDATES: usize = 16;

pub(super) struct Descriptor {
    api: &'static Cudnn,
    raw: cudnnBackendDescriptor_t,
}

/// An attribute's value: an array of elements whose type cuDNN knows by this name.
pub(super) trait Value {
    fn array(&self) -> (Type, usize, *const c_void);
}

pub(super) trait Element {
    const TYPE: Type;
}

macro_rules! elements {
    ($($element:ty => $name:ident,)*) => {
        $(impl Element for $element {
            const TYPE: Type = $name;
        })*
    };
}

/// A pointer to an operand, as opposed to a descriptor.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Address(pub(super) *const c_void);

elements! {
    bool => CUDNN_TYPE_BOOLEAN,
    u8 => CUDNN_TYPE_CHAR,
    i64 => CUDNN_TYPE_INT64,
    f64 => CUDNN_TYPE_DOUBLE,
    Address => CUDNN_TYPE_VOID_PTR,
    cudnnHandle_t => CUDNN_TYPE_HANDLE,
    cudnnBackendDescriptor_t => CUDNN_TYPE_BACKEND_DESCRIPTOR,
    cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    cudnnPointwiseMode_t => CUDNN_TYPE_POINTWISE_MODE,
    cudnnReduceTensorOp_t => CUDNN_TYPE_REDUCTION_OPERATOR_TYPE,
    cudnnRngDistribution_t => CUDNN_TYPE_RNG_DISTRIBUTION,
    cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE,
}

impl<T: Element> Value for T {
    fn array(&self) -> (Type, usize, *const c_void) {
        (T::TYPE, 1, ptr::from_ref(self).cast())
    }
}

impl<T: Element> Value for Vec<T> {
    fn array(&self) -> (Type, usize, *const c_void) {
        (T::TYPE, self.len(), self.as_ptr().cast())
    }
}

impl Value for Descriptor {
    fn array(&self) -> (Type, usize, *const c_void) {
        self.raw.array()
    }
}

impl Descriptor {
    fn empty(api: &'static Cudnn, kind: Kind) -> Result<Self> {
        // SAFETY: the call writes the descriptor.
        Ok(Self { api, raw: unsafe { out_param(|to| api.cudnnBackendCreateDescriptor(kind, to)) }? })
    }

    pub(super) fn new(api: &'static Cudnn, kind: Kind, attributes: &[(Name, &dyn Value)]) -> Result<Self> {
        let descriptor = Self::empty(api, kind)?;
        for &(name, value) in attributes {
            let (element, count, values) = value.array();
            // SAFETY: `values` points to `count` elements of that type.
            unsafe { api.cudnnBackendSetAttribute(descriptor.raw, name, element, count as i64, values) }
                .with_context(|| format!("{name:?}"))?;
        }
        // SAFETY: the descriptor is alive.
        unsafe { api.cudnnBackendFinalize(descriptor.raw) }.with_context(|| format!("{kind:?}"))?;
        Ok(descriptor)
    }

    /// Returns how many of `values` were filled.
    fn get<T: Element>(&self, name: Name, values: &mut [T]) -> Result<usize> {
        let (room, values) = (values.len() as i64, values.as_mut_ptr().cast());
        // SAFETY: cuDNN writes the count, and at most `room` elements of the named type.
        let count = unsafe {
            out_param(|to| self.api.cudnnBackendGetAttribute(self.raw, name, T::TYPE, room, to, values))
        };
        Ok(count?.min(room) as usize)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is ours, and what was built from it has been dropped first.
        _ = unsafe { self.api.cudnnBackendDestroyDescriptor(self.raw) };
    }
}

/// What to plan for: a live GPU, or only the description of one.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Handle(cudnnHandle_t),
    Described(&'a CStr),
}

/// Descriptors that are destroyed last to first, since later ones refer to earlier ones.
#[derive(Default)]
pub(super) struct DescriptorStack(Vec<Descriptor>);

impl DescriptorStack {
    pub(super) fn keep(&mut self, descriptor: Descriptor) -> cudnnBackendDescriptor_t {
        let raw = descriptor.raw;
        self.0.push(descriptor);
        raw
    }
}

impl Drop for DescriptorStack {
    fn drop(&mut self) {
        while self.0.pop().is_some() {}
    }
}

/// A compiled graph.
pub(super) struct Executable {
    plan: Descriptor,
    pub(super) workspace_bytes: usize,
    _parts: DescriptorStack,
}

impl Executable {
    /// `parts` holds the `operations` and all that they refer to.
    pub(super) fn new(
        api: &'static Cudnn,
        target: Target,
        operations: Vec<cudnnBackendDescriptor_t>,
        mut parts: DescriptorStack,
    ) -> Result<Self> {
        let mut make =
            |kind, attributes: &[_]| anyhow::Ok(parts.keep(Descriptor::new(api, kind, attributes)?));
        let (handle, described) = match target {
            Target::Handle(handle) => (Some(handle), None),
            Target::Described(json) => {
                let json = json.to_bytes_with_nul().to_vec();
                let attributes = [(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, &json as _)];
                (None, Some(Descriptor::new(api, CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &attributes)?))
            }
        };
        let with_handle = |name| handle.as_ref().map(|handle| (name, handle as &dyn Value));
        let with_description = |name| described.as_ref().map(|described| (name, described as &dyn Value));

        let mut attributes = vec![(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operations as &dyn Value)];
        attributes.extend(with_handle(CUDNN_ATTR_OPERATIONGRAPH_HANDLE));
        let graph = make(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &attributes)?;

        let mut attributes = vec![
            (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &graph as &dyn Value),
            (CUDNN_ATTR_ENGINEHEUR_MODE, &cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A),
        ];
        attributes.extend(with_description(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP));
        let heuristics = Descriptor::new(api, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, &attributes)?;
        let empty = |_| Ok(parts.keep(Descriptor::empty(api, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)?));
        let mut engines = (0..CANDIDATES).map(empty).collect::<Result<Vec<_>>>()?;
        let count = heuristics.get(CUDNN_ATTR_ENGINEHEUR_RESULTS, &mut engines)?;

        let mut outcome = Err(anyhow!("it has no engine for the graph"));
        for engine in &engines[..count] {
            let mut attributes = vec![(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine as &dyn Value)];
            attributes.extend(with_handle(CUDNN_ATTR_EXECUTION_PLAN_HANDLE));
            attributes.extend(with_description(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP));
            outcome = Descriptor::new(api, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &attributes);
            if outcome.is_ok() {
                break;
            }
        }
        let (plan, mut workspace_bytes) = (outcome?, [0_i64]);
        plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, &mut workspace_bytes)?;
        parts.0.extend(described.into_iter().chain([heuristics]));
        Ok(Self { plan, workspace_bytes: workspace_bytes[0] as usize, _parts: parts })
    }

    /// # Safety
    /// Each address is of the tensor with that id: on the host for a scalar, and else on the GPU.
    pub(super) unsafe fn run(
        &self,
        handle: cudnnHandle_t,
        operands: Vec<(i64, Address)>,
        workspace: Address,
    ) -> Result<()> {
        let (api, (ids, addresses)): (_, (Vec<_>, Vec<_>)) = (self.plan.api, operands.into_iter().unzip());
        let attributes = [
            (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &ids as _),
            (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &addresses as _),
            (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, &workspace as _),
        ];
        let pack = Descriptor::new(api, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &attributes)?;
        // SAFETY: the caller promises that the pack's addresses are those of the graph's tensors.
        unsafe { api.cudnnBackendExecute(handle, self.plan.raw, pack.raw) }
    }
}
