//! The limits that a device's measured bandwidth and arithmetic put on decoding.

use brood_kernels::Device;
use brood_kernels::llm::Traffic;

use crate::failure::Result;
use crate::options::DeviceFlags;
use crate::screen::units::grouped;

pub struct Roofline {
    /// In bytes per second.
    pub bandwidth: f64,
    /// Operations per second on 16-bit floats, at which tensor cores have half of their int8 rate. A CPU has none.
    operations: Option<f64>,
}

impl Roofline {
    /// This takes memory of its own, so drop the model first.
    pub fn measure(flags: &DeviceFlags) -> Result<Self> {
        let device = Device::open(flags.device, &flags.options())?;
        let operations = if device.is_gpu() { Some(device.int8_limit()? / 2.0) } else { None };
        Ok(Self { bandwidth: device.bandwidth()?, operations })
    }

    /// The least time for one new token of a batch: the longer of its memory traffic and its GEMMs.
    pub fn decode_seconds(&self, traffic: &Traffic, batch: usize) -> f64 {
        let bytes = traffic.weights as f64 / batch as f64 + (traffic.cache + traffic.state) as f64;
        let operations = (traffic.body_operations + traffic.head_operations) as f64;
        self.operations.map_or(0.0, |rate| operations / rate).max(bytes / self.bandwidth)
    }

    /// The least time for one prompt token, which is that of its GEMMs.
    pub fn prefill_seconds(&self, traffic: &Traffic) -> Option<f64> {
        self.operations.map(|rate| traffic.body_operations as f64 / rate)
    }
}

pub fn speed(per_second: f64) -> String {
    if per_second < 1000.0 { format!("{per_second:.1}") } else { grouped(per_second.round() as u64) }
}
