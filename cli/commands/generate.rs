//! `brood generate`.

use std::io::IsTerminal;

use brood_kernels::{Device, DeviceChoice};
use brood_models::internal::generate;

use super::saved;
use crate::failure::Result;
use crate::options::Generate;
use crate::screen::{log, output};

pub fn run(flags: &Generate) -> Result<()> {
    if let DeviceChoice::Cuda(_) = flags.device.device {
        Device::open(flags.device.device, &flags.device.options())?;
        log::line("an EGG model generates on the CPU, with the same result as on any device");
    }
    let model = saved::model(&flags.model)?;
    let generation = generate(&model, &flags.prompt(), &flags.sampling.sampling())?;
    if flags.output.json {
        return output::result(&flags.output, &generation.complete()?, "");
    }
    for token in generation {
        output::write(&token?.text)?;
    }
    output::write(if std::io::stdout().is_terminal() { "\n" } else { "" })
}
