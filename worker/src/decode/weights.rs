//! Where a request finds its model: on the device for good, or as the newest copy of a run's weights.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use brood_models::Model;
use brood_models::internal::Reader;
use brood_proto::wire::ServedModel;

use super::RUN_SLOTS;

/// Opens a copy of some weights with this many slots, on any thread and as often as needed.
pub type ModelLoader = Arc<dyn Fn(usize) -> brood_models::Result<Model> + Send + Sync>;

/// One set of weights.
#[derive(Clone)]
pub(super) struct Version {
    /// Sequences are batched together if they have the same.
    pub number: u64,
    pub reader: Reader,
    /// For a run's weights.
    pub step: Option<u64>,
    /// For a copy of them: how to open it.
    pub copy: Option<ModelLoader>,
}

impl Version {
    pub fn of(model: &Model) -> Self {
        Self::new(Reader::of(model))
    }

    pub fn new(reader: Reader) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self { number: COUNT.fetch_add(1, Relaxed), reader, step: None, copy: None }
    }

    fn copied(step: u64, loader: ModelLoader) -> brood_models::Result<Self> {
        let version = Self::of(&loader(RUN_SLOTS)?);
        Ok(Self { step: Some(step), copy: Some(loader), ..version })
    }
}

/// Holds the newest copy of a run's weights. A sequence keeps the copy that it began with.
#[derive(Clone)]
pub struct WeightStore(Arc<Mutex<Version>>);

impl WeightStore {
    /// With the weights after `step`.
    pub fn new(step: u64, loader: ModelLoader) -> brood_models::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(Version::copied(step, loader)?))))
    }

    pub(crate) fn replace(&self, step: u64, loader: ModelLoader) -> brood_models::Result<()> {
        let version = Version::copied(step, loader)?;
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = version;
        Ok(())
    }
}

pub(super) enum Source {
    Resident(Version),
    WeightStore(WeightStore),
}

/// By their served names.
pub(super) type Sources = BTreeMap<String, Source>;

impl Source {
    pub fn version(&self) -> Version {
        match self {
            Self::Resident(version) => version.clone(),
            Self::WeightStore(store) => store.0.lock().unwrap_or_else(PoisonError::into_inner).clone(),
        }
    }

    pub fn announce(&self, name: &str) -> ServedModel {
        let reader = self.version().reader;
        ServedModel { name: name.into(), chat: reader.has_chat(), vocabulary: reader.vocabulary_size() as u32 }
    }
}
