//! Decimal numbers, read with no float on the way.

pub struct Decimal<'a> {
    is_negative: bool,
    whole: &'a [u8],
    fraction: &'a [u8],
    exponent: Option<i8>,
}

impl<'a> Decimal<'a> {
    /// The decimal mark is a point or a comma.
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        let (is_negative, text) = match text {
            [sign @ (b'-' | b'+'), rest @ ..] => (*sign == b'-', rest),
            _ => (false, text),
        };
        let (whole, rest) = split_digits(text);
        let (fraction, rest) = match rest {
            [b'.' | b',', rest @ ..] => split_digits(rest),
            _ => (&[][..], rest),
        };
        let exponent = match rest {
            [] => None,
            [b'e' | b'E', exponent @ ..] => Some(str::from_utf8(exponent).ok()?.parse().ok()?),
            _ => return None,
        };
        let has_digits = !whole.is_empty() || !fraction.is_empty();
        has_digits.then_some(Self { is_negative, whole, fraction, exponent })
    }

    /// The whole part of the number times 10 to `power`, if a `u64` holds it.
    pub fn scaled(&self, power: u8) -> Option<u64> {
        let push =
            |value: u64, digit: &u8| value.checked_mul(10)?.checked_add((digit - b'0').into());
        let places = self.places(power);
        let whole = &self.whole[..places.min(self.whole.len())];
        let fraction = &self.fraction[..(places - whole.len()).min(self.fraction.len())];
        let value = whole.iter().try_fold(0, push).filter(|_| !self.is_negative)?;
        let value = fraction.iter().try_fold(value, push)?;
        let zeros = places.saturating_sub(self.whole.len() + self.fraction.len());
        value.checked_mul(10u64.checked_pow(zeros as u32)?)
    }

    pub fn is_whole(&self) -> bool {
        self.whole.iter().chain(self.fraction).skip(self.places(0)).all(|&digit| digit == b'0')
    }

    /// Whether the digits stop before the units, as in `1.7E+09`.
    pub fn is_rounded(&self) -> bool {
        self.places(0) > self.whole.len() + self.fraction.len()
    }

    /// Whether it could as well be a number of thousands, as `1.000` and `1,500` could.
    pub fn may_be_grouped(&self) -> bool {
        self.exponent.is_none() && self.fraction.len() == 3 && self.whole.len() <= 3
    }

    /// How many digits come before the mark in the number times 10 to `power`.
    fn places(&self, power: u8) -> usize {
        let places = self.whole.len() + usize::from(power);
        places.saturating_add_signed(self.exponent.unwrap_or(0).into())
    }
}

fn split_digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
}
