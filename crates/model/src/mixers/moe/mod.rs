//! A mixture of experts (MoE): a router, the experts that it chooses for each token, and perhaps an MLP that all share.

mod expert_linear;
mod experts;
mod router;
mod shared_expert;
mod spec;

use anyhow::Result;
use experts::Experts;
pub(crate) use experts::{DOWN, GATE_UP};
use kernels::Tensor;
use router::{Choices, Router};
use shared_expert::SharedExpert;
pub(crate) use spec::{ExpertsSpec, MoeSpec, RouterSpec, SharedSpec};

use super::mlp::{self, Mlp};
use crate::context::Context;
use crate::layers::Destination;
use crate::layers::norm::{self, Norm, NormSpec};
use crate::params::Scope;
use crate::stream::SideValues;

pub(crate) struct Moe {
    router: Router,
    experts: Experts,
    shared: Option<Shared>,
}

#[expect(clippy::large_enum_variant, reason = "a layer has one")]
enum Shared {
    Gated(SharedExpert),
    Normed { mlp: Mlp, mlp_norms: Sandwich, expert_norms: Sandwich },
}

pub(crate) struct Saved {
    router: router::Saved,
    choices: Choices,
    experts: experts::Saved,
    shared: Option<SharedSaved>,
}

#[expect(clippy::large_enum_variant, reason = "a layer saves one")]
enum SharedSaved {
    Gated(shared_expert::Saved),
    Normed { mlp: mlp::Saved, mlp_norms: [norm::Saved; 2], expert_norms: [norm::Saved; 2] },
}

impl Saved {
    /// Frees the output of the shared MLP's activation. The experts never keep theirs.
    pub(crate) fn drop_activation(&mut self) {
        if let Some(SharedSaved::Normed { mlp, .. }) = &mut self.shared {
            mlp.drop_activation();
        }
    }
}

impl Moe {
    pub(crate) fn declare(scope: &mut Scope, spec: &MoeSpec, hidden_size: usize, layer: usize) -> Self {
        let router = Router::declare(scope, spec.router, hidden_size, spec.experts.count, layer);
        let experts = Experts::declare(scope, &spec.experts, hidden_size);
        let shared = spec.shared.map(|shared| match shared {
            SharedSpec::Gated { module, intermediate_size, gate } => {
                let sizes = [hidden_size, intermediate_size];
                Shared::Gated(SharedExpert::declare(scope, (module, gate), sizes, spec.experts.glu))
            }
            SharedSpec::Normed { mlp, mlp_norms, expert_norms } => Shared::Normed {
                mlp: Mlp::declare(scope, &mlp, hidden_size, layer),
                mlp_norms: Sandwich::declare(scope, mlp_norms, hidden_size),
                expert_norms: Sandwich::declare(scope, expert_norms, hidden_size),
            },
        });
        Self { router, experts, shared }
    }

    pub(crate) fn forward(
        &self,
        cx: Context,
        x: Tensor,
        side: &SideValues,
        y: Option<Destination>,
    ) -> Result<Saved> {
        let (choices, router) = self.router.forward(cx, &x, side, self.experts.wants_dense_weights())?;
        let routed = |x, y: Option<Destination>| self.experts.forward(cx, x, &choices, y);
        let then_y = y.map(|y| Destination::adding_to(y.tensor));
        let (experts, shared) = match &self.shared {
            None => (routed(x, y)?, None),
            Some(Shared::Gated(expert)) => {
                (routed(x.clone(), y)?, Some(SharedSaved::Gated(expert.forward(cx, &x, then_y)?)))
            }
            Some(Shared::Normed { mlp, mlp_norms, expert_norms }) => {
                let (y, then_y) =
                    y.zip(then_y).expect("a norm follows, which needs the output even in recomputation");
                let (experts, expert_norms) = expert_norms.forward(cx, &x, y, |x, y| routed(x, Some(y)))?;
                let (mlp, mlp_norms) =
                    mlp_norms.forward(cx, &x, then_y, |x, y| mlp.forward(cx, x, side, Some(y)))?;
                (experts, Some(SharedSaved::Normed { mlp, mlp_norms, expert_norms }))
            }
        };
        Ok(Saved { router, choices, experts, shared })
    }

    /// A shared MLP reads `d_y` after `d_x` is written. A norm on either side of the mixer keeps the two apart.
    pub(crate) fn backward(
        &self,
        cx: Context,
        saved: Saved,
        d_y: &Tensor,
        d_side: &mut SideValues,
        d_x: Destination,
    ) -> Result<()> {
        assert!(d_y.address() != d_x.tensor.address(), "a mixture of experts needs a norm beside it");
        let Saved { router, choices, experts, shared } = saved;
        let routed = |d_y: &Tensor, d_x: Destination| self.experts.backward(cx, experts, &choices, d_y, d_x);
        let then_d_x = Destination::adding_to(d_x.tensor);
        let d_weights = match self.shared.as_ref().zip(shared) {
            None => routed(d_y, d_x)?,
            Some((Shared::Gated(expert), SharedSaved::Gated(saved))) => {
                expert.backward(cx, saved, d_y, d_x)?;
                routed(d_y, then_d_x)?
            }
            Some((
                Shared::Normed { mlp, mlp_norms, expert_norms },
                SharedSaved::Normed { mlp: saved, mlp_norms: of_mlp, expert_norms: of_experts },
            )) => {
                mlp_norms
                    .backward(cx, of_mlp, (d_y, d_x), |d_y, d_x| mlp.backward(cx, saved, d_y, d_side, d_x))?;
                expert_norms.backward(cx, of_experts, (d_y, then_d_x), routed)?
            }
            Some(_) => unreachable!("a mixer gets back what its own forward pass saved"),
        };
        self.router.backward(cx, (&choices.routing, router), d_weights, d_side, then_d_x)
    }
}

/// A norm before a branch and one after it.
struct Sandwich([Norm; 2]);

impl Sandwich {
    fn declare(scope: &mut Scope, specs: [NormSpec; 2], hidden_size: usize) -> Self {
        Self(specs.map(|spec| Norm::declare(scope, spec, hidden_size)))
    }

    fn forward<T>(
        &self,
        cx: Context,
        x: &Tensor,
        y: Destination,
        branch: impl FnOnce(Tensor, Destination) -> Result<T>,
    ) -> Result<(T, [norm::Saved; 2])> {
        let (normed, before) = self.0[0].forward(cx, x, cx.compute())?;
        let mixed = cx.device().allocate_like(x, cx.compute())?;
        let saved = branch(normed, Destination::replacing(&mixed))?;
        Ok((saved, [before, self.0[1].forward_into(cx, &mixed, y)?]))
    }

    fn backward<T>(
        &self,
        cx: Context,
        [before, after]: [norm::Saved; 2],
        (d_y, d_x): (&Tensor, Destination),
        branch: impl FnOnce(&Tensor, Destination) -> Result<T>,
    ) -> Result<T> {
        let like = || cx.device().allocate_like(d_y, cx.compute());
        let (d_mixed, d_normed) = (like()?, like()?);
        self.0[1].backward(cx, after, d_y, Destination::replacing(&d_mixed))?;
        let result = branch(&d_mixed, Destination::replacing(&d_normed))?;
        self.0[0].backward(cx, before, &d_normed, d_x).map(|()| result)
    }
}
