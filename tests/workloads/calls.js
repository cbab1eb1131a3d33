// Splits its time 60/40 between two chains of calls.
"use strict";

/** @param {number} rounds */
function spin(rounds) {
  let x = 1;
  for (let i = 0; i < rounds; i++) x = (Math.imul(x, 1664525) + 1) >> 1;
  return x;
}

const heavyInner = () => spin(30_000_000) + 1;
const heavyMiddle = () => heavyInner() + 1;
const heavyOuter = () => heavyMiddle() + 1;
const lightInner = () => spin(20_000_000) + 1;
const lightMiddle = () => lightInner() + 1;
const lightOuter = () => lightMiddle() + 1;

for (let round = 0; round < 20; round++) {
  heavyOuter();
  lightOuter();
}
