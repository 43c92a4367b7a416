//! Describes a launch of one of our kernels. The argument types here mirror the structs of `kernels/*.cu`.

use std::fmt;

use kernels::{Dropout, Dtype, Tensor};

pub(crate) const BLOCK: usize = 256;
pub(crate) const MAX_BLOCK: usize = 1024;
pub(crate) const WARP: usize = 32;
/// The widest load or store.
const GROUP_BYTES: usize = 16;

/// `launch!(queue, kernel{template arguments}[grid](arguments))` queues a kernel, unless the grid is empty. As a
/// template argument, a tensor stands for its element type.
macro_rules! launch {
    ($queue:expr, $name:ident$({$($template:expr),* $(,)?})?[$grid:expr]($($argument:expr),* $(,)?)) => {{
        let grid: $crate::launch::Grid = $grid;
        let kernel = $crate::launch::Kernel { name: stringify!($name), template: vec![$($($template.into()),*)?] };
        let arguments = &mut [$($crate::launch::Argument::from($argument)),*];
        if grid.blocks.contains(&0) { Ok(()) } else { $queue.launch(kernel, grid, arguments) }
    }};
}
pub(crate) use launch;

/// Returns how many elements a thread loads at once: 16 bytes of the widest dtype among `operands`, or 1 unless each
/// run of `run` elements in every row starts on such a group.
pub(crate) fn group_len(run: usize, operands: &[Option<&Tensor>]) -> usize {
    let operands = || operands.iter().flatten();
    let len = GROUP_BYTES / operands().map(|tensor| tensor.dtype().bytes()).max().unwrap_or(GROUP_BYTES);
    let is_aligned = |tensor: &&Tensor| {
        tensor.address().is_multiple_of(len * tensor.dtype().bytes())
            && (tensor.rows() == 1 || tensor.stride().is_multiple_of(len))
    };
    if run.is_multiple_of(len) && operands().all(is_aligned) { len } else { 1 }
}

/// One instance of a kernel's template. It is compiled when it is first launched.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Kernel {
    pub(crate) name: &'static str,
    pub(crate) template: Vec<TemplateArgument>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum TemplateArgument {
    Type(&'static str),
    Number(usize),
    Flag(bool),
}

/// Writes the instance as C++ names it.
impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spell = |argument: &TemplateArgument| match argument {
            TemplateArgument::Type(name) => name.to_string(),
            TemplateArgument::Number(number) => number.to_string(),
            TemplateArgument::Flag(flag) => flag.to_string(),
        };
        let arguments: Vec<_> = self.template.iter().map(spell).collect();
        match arguments.is_empty() {
            true => f.write_str(self.name),
            false => write!(f, "{}<{}>", self.name, arguments.join(", ")),
        }
    }
}

impl From<&Tensor> for TemplateArgument {
    fn from(tensor: &Tensor) -> Self {
        Self::Type(if tensor.dtype() == Dtype::Bf16 { "bf16" } else { "float" })
    }
}

impl From<Option<&Tensor>> for TemplateArgument {
    fn from(tensor: Option<&Tensor>) -> Self {
        tensor.map_or(Self::Type("Absent"), Self::from)
    }
}

impl From<usize> for TemplateArgument {
    fn from(number: usize) -> Self {
        Self::Number(number)
    }
}

impl From<bool> for TemplateArgument {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    /// The blocks along x, y and z. The last two are at most 65,535.
    pub(crate) blocks: [usize; 3],
    /// The threads of a block, in whole warps.
    pub(crate) threads: usize,
    /// The dynamic shared memory of a block, which `dynamic_shared` returns.
    pub(crate) shared_bytes: usize,
    pub(crate) work: Work,
}

/// What the cost model counts of a kernel, beside the bytes that it moves.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    /// Most kernels take as long as their operands do to move.
    None,
    /// It multiplies tiles in shared memory. `waits` times in turn, a multiprocessor has nothing to do but wait for those.
    Tiles { flops: f64, dtype: Dtype, waits: usize },
    /// It is a grouped GEMM, which fetches its tiles while it multiplies others.
    Grouped { flops: f64, dtype: Dtype },
}

impl Grid {
    pub(crate) fn of_blocks(blocks: usize, threads: usize) -> Self {
        Self { blocks: [blocks, 1, 1], threads, shared_bytes: 0, work: Work::None }
    }

    /// Returns at least this many threads.
    pub(crate) fn of_threads(threads: usize) -> Self {
        Self::of_blocks(threads.div_ceil(BLOCK), BLOCK)
    }
}

/// A kernel's argument, as little-endian words. The driver reads as many bytes as the parameter has, so a tensor
/// serves as `Rows` or as a bare pointer, and a count as an integer of any width.
#[derive(Clone, Copy)]
pub(crate) struct Argument {
    pub(crate) words: [u64; 8],
    /// The bytes that the kernel reads and writes through it, for the cost model.
    pub(crate) bytes_moved: usize,
}

impl Argument {
    /// Makes a struct of these fields, which lie end to end.
    pub(crate) fn of_fields<T: bytemuck::Pod>(fields: &[T]) -> Self {
        let (mut words, bytes): ([u64; 8], &[u8]) = ([0; 8], bytemuck::cast_slice(fields));
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Self { words, bytes_moved: 0 }
    }

    /// Makes the argument for a tensor of which the kernel moves `elements`, and not each one once.
    pub(crate) fn moving(tensor: &Tensor, elements: usize) -> Self {
        Self { bytes_moved: elements * tensor.dtype().bytes(), ..tensor.into() }
    }

    /// Makes the argument for a tensor that the kernel both reads and writes.
    pub(crate) fn updated(tensor: &Tensor) -> Self {
        Self::moving(tensor, 2 * tensor.len())
    }
}

impl From<&Tensor> for Argument {
    fn from(tensor: &Tensor) -> Self {
        assert!(!tensor.on_host(), "{tensor:?} is not a tensor of the GPU");
        Self { bytes_moved: tensor.bytes(), ..Self::of_fields(&[tensor.address(), tensor.stride()]) }
    }
}

impl From<Dropout<'_>> for Argument {
    fn from(Dropout { rate, site, token_keys }: Dropout) -> Self {
        let (threshold, scale) = Dropout::threshold_and_scale(rate);
        let last = u64::from(threshold) | u64::from(scale.to_bits()) << 32;
        Self::of_fields(&[token_keys.address() as u64, site, last])
    }
}

impl<T: Into<Argument>> From<Option<T>> for Argument {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::from(0), T::into)
    }
}

impl From<usize> for Argument {
    fn from(count: usize) -> Self {
        Self::of_fields(&[count])
    }
}

impl From<bool> for Argument {
    fn from(flag: bool) -> Self {
        usize::from(flag).into()
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self::of_fields(&[value])
    }
}
