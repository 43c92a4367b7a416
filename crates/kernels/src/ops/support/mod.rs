//! What the operations' files share: operand checks, element access for the references, and inputs for the cases.

pub(super) mod check;
pub(super) mod fixture;
pub(super) mod scalar;
