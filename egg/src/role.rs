//! What a tensor is for. A recipe treats all tensors of one role alike.

use std::ops::Index;

/// A tensor's job, which is the same in every layer. Each is named as in [`Shape::tensors`](crate::Shape::tensors).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Role {
    Embedding,
    HeadNorm,
    Head,
    GruNorm,
    Bf,
    Bh,
    Wf,
    Uf,
    Wh,
    Uh,
    MlpNorm,
    Up,
    Down,
}

impl Role {
    /// In the order of their numbers.
    pub const ALL: [Self; 13] = {
        use Role::*;
        [Embedding, HeadNorm, Head, GruNorm, Bf, Bh, Wf, Uf, Wh, Uh, MlpNorm, Up, Down]
    };

    /// Whether its tensors are matrices, rather than gains or biases.
    pub const fn is_matrix(self) -> bool {
        !matches!(self, Self::HeadNorm | Self::GruNorm | Self::MlpNorm | Self::Bf | Self::Bh)
    }
}

/// A value for each role.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByRole<T>(pub [T; Role::ALL.len()]);

impl<T> ByRole<T> {
    /// Asks `value` for each.
    pub fn new(value: impl FnMut(Role) -> T) -> Self {
        Self(Role::ALL.map(value))
    }
}

impl<T: Copy> From<T> for ByRole<T> {
    fn from(value: T) -> Self {
        Self::new(|_| value)
    }
}

impl<T> Index<Role> for ByRole<T> {
    type Output = T;

    fn index(&self, role: Role) -> &T {
        &self.0[role as usize]
    }
}
