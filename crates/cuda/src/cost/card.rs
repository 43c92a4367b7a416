//! The GPUs whose speed is known, from NVIDIA's data sheets.

use kernels::Dtype;

use crate::Architecture;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Card {
    /// What `shardtune plan --gpu` calls it.
    pub name: &'static str,
    /// The driver's name for the card has all of these words.
    words: &'static str,
    pub architecture: Architecture,
    gibibytes: f64,
    /// Dense bf16 with fp32 sums, and then TF32 and plain fp32.
    teraflops: [f64; 3],
    /// The memory's bandwidth, in GB/s.
    bandwidth: f64,
    pub(super) link: Link,
}

/// What joins the GPUs of a group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Link {
    /// NVLink, with its GB/s in each direction.
    Nvlink(f64),
    /// PCIe, with the GB/s of sixteen lanes in each direction.
    Pcie(f64),
    Network,
}

const fn card(
    (name, words): (&'static str, &'static str),
    (capability, multiprocessors): (usize, usize),
    (gibibytes, bandwidth): (f64, f64),
    teraflops: [f64; 3],
    link: Link,
) -> Card {
    let architecture = Architecture { capability, multiprocessors };
    Card { name, words, architecture, gibibytes, teraflops, bandwidth, link }
}

/// The first card whose words match is taken, so the more particular names come first.
#[rustfmt::skip]
static CARDS: [Card; 20] = [
    card(("b200", "B200"),                   (100, 148), (178.3, 7700.), [2250., 1100., 75.], Link::Nvlink(900.)),
    card(("h200-nvl", "H200 NVL"),           (90, 132),  (139.8, 4800.), [835.5, 417.5, 60.], Link::Pcie(64.)),
    card(("h200", "H200"),                   (90, 132),  (139.8, 4800.), [989.4, 494.7, 67.], Link::Nvlink(450.)),
    card(("h100-nvl", "H100 NVL"),           (90, 132),  (93.1, 3900.),  [835.5, 417.5, 60.], Link::Pcie(64.)),
    card(("h100-pcie", "H100 PCIe"),         (90, 114),  (79.2, 2000.),  [756., 378., 51.],   Link::Pcie(64.)),
    card(("h100", "H100"),                   (90, 132),  (79.2, 3350.),  [989.4, 494.7, 67.], Link::Nvlink(450.)),
    card(("a100-80gb-pcie", "A100 80GB PCIe"), (80, 108), (79.2, 1935.), [312., 156., 19.5],  Link::Pcie(32.)),
    card(("a100-80gb", "A100 80GB"),         (80, 108),  (79.2, 2039.),  [312., 156., 19.5],  Link::Nvlink(300.)),
    card(("a100-40gb-pcie", "A100 40GB PCIe"), (80, 108), (39.4, 1555.), [312., 156., 19.5],  Link::Pcie(32.)),
    card(("a100-40gb", "A100 40GB"),         (80, 108),  (39.4, 1555.),  [312., 156., 19.5],  Link::Nvlink(300.)),
    card(("l40s", "L40S"),                   (89, 142),  (44.4, 864.),   [362., 183., 91.6],  Link::Pcie(32.)),
    card(("l4", "L4"),                       (89, 58),   (22.0, 300.),   [121., 60., 30.3],   Link::Pcie(32.)),
    card(("a40", "A40"),                     (86, 84),   (44.4, 696.),   [149.7, 74.8, 37.4], Link::Pcie(32.)),
    card(("a10g", "A10G"),                   (86, 80),   (22.0, 600.),   [70., 35., 35.],     Link::Pcie(32.)),
    card(("a10", "A10"),                     (86, 72),   (22.0, 600.),   [125., 62.5, 31.2],  Link::Pcie(32.)),
    card(("rtx-6000-ada", "RTX 6000 Ada"),   (89, 142),  (47.5, 960.),   [364.2, 182.1, 91.1], Link::Pcie(32.)),
    card(("rtx-a6000", "RTX A6000"),         (86, 84),   (47.5, 768.),   [154.8, 77.4, 38.7], Link::Pcie(32.)),
    card(("rtx-5090", "RTX 5090"),           (120, 170), (31.3, 1792.),  [209.5, 104.8, 104.8], Link::Pcie(64.)),
    card(("rtx-4090", "RTX 4090"),           (89, 128),  (23.5, 1008.),  [165.2, 82.6, 82.6], Link::Pcie(32.)),
    card(("rtx-3090", "RTX 3090"),           (86, 82),   (23.6, 936.),   [71., 35.6, 35.6],   Link::Pcie(32.)),
];

impl Card {
    /// Stands for any other GPU when plans are compared. Its times are not shown.
    pub const OTHER: Self = card(("", ""), (80, 108), (0., 1000.), [200., 100., 40.], Link::Pcie(32.));

    pub fn all() -> &'static [Self] {
        &CARDS
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        CARDS.iter().find(|card| card.name == name)
    }

    /// A laptop's variant of a card, or a MIG slice of it, has fewer multiprocessors and so is not that card.
    pub(crate) fn recognise(driver_name: &str, architecture: Architecture) -> Option<&'static Self> {
        let has = |word: &str| driver_name.split([' ', '-']).any(|other| other.eq_ignore_ascii_case(word));
        CARDS.iter().find(|card| card.architecture == architecture && card.words.split(' ').all(has))
    }

    /// Returns the memory that the driver reports.
    pub fn bytes(&self) -> usize {
        (self.gibibytes * f64::from(1 << 30)) as usize
    }

    /// Returns the peak FLOP/s of GEMMs whose operands have `dtype`.
    pub fn peak_flops(&self, dtype: Dtype, tf32: bool) -> f64 {
        let [bf16_peak, tf32_peak, fp32_peak] = self.teraflops;
        1e12 * match dtype {
            Dtype::Bf16 => bf16_peak,
            _ if tf32 => tf32_peak,
            _ => fp32_peak,
        }
    }

    pub(super) fn peak_bytes_per_second(&self) -> f64 {
        1e9 * self.bandwidth
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_are_known_by_the_drivers_names() {
        for (driver_name, capability, multiprocessors, name) in [
            ("NVIDIA H100 80GB HBM3", 90, 132, Some("h100")),
            ("NVIDIA H100 PCIe", 90, 114, Some("h100-pcie")),
            ("NVIDIA H100 NVL", 90, 132, Some("h100-nvl")),
            ("NVIDIA A100-SXM4-80GB", 80, 108, Some("a100-80gb")),
            ("NVIDIA A100-PCIE-40GB", 80, 108, Some("a100-40gb-pcie")),
            ("NVIDIA A10G", 86, 80, Some("a10g")),
            ("NVIDIA L40S", 89, 142, Some("l40s")),
            ("NVIDIA L40", 89, 142, None),
            ("NVIDIA GeForce RTX 4090", 89, 128, Some("rtx-4090")),
            ("NVIDIA GeForce RTX 4090 Laptop GPU", 89, 76, None),
            ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 90, 60, None),
        ] {
            let card = Card::recognise(driver_name, Architecture { capability, multiprocessors });
            assert_eq!(card.map(|card| card.name), name, "{driver_name}");
        }
    }
}
