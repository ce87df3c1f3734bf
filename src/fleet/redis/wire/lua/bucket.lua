-- The token bucket, GCRA and the leaky bucket.
--
-- An amount is whole tokens and a part, out of `period`. Each microsecond refills `rate` parts.
-- The level is all that this generation has been charged, less refunds, so the level less the debt
-- is all that has refilled. That is how a refund knows what is left of its charge.

local bucket_gauge = has_buckets == 1 and function()
  local LAYOUT, SIZE = '<Bddddddddd', 73
  -- `rate` and `period` are the stored ones, until `convert` puts the caller's in their place.
  local slot, capacity, period, rate, own_period, own_rate
  local generation, at, debt, debt_part, level, level_part, refunded

  local function refill(to)
    if to <= at then return end
    local whole, part = divide(to - at, rate, 0, period)
    at, debt, debt_part = to, debt - whole, debt_part - part
    if debt_part < 0 then debt, debt_part = debt - 1, debt_part + period end
    if debt < 0 then debt, debt_part = 0, 0 end
  end

  local function wait(cost)
    local excess = debt + cost - capacity
    if excess < 0 or excess + debt_part == 0 then return 0 end
    -- `at` is ahead of `now` if the clock has stepped back.
    local span = divide(excess, period, debt_part + rate - 1, rate) + (at - now)
    return span < HORIZON and span or HORIZON
  end

  local function save()
    values[slot] = pack(LAYOUT, VERSION, generation, at, rate, period, debt, debt_part, level,
      level_part, refunded)
    recoveries[slot] = wait(capacity)
  end

  local function set_rate(new_rate, new_period)
    debt_part = divide(debt_part, new_period, 0, period)
    level_part = divide(level_part, new_period, 0, period)
    period, rate = new_period, new_rate
  end

  -- `set_policy` cannot reach every key, so a key that has had no call since is converted now.
  local function apply_changes(changes)
    local stored_at, stored_rate, stored_period = at, rate, period
    for index = 1, #changes - 1, 5 do
      local from_rate, from_period, to_rate, to_period, time = unpack(changes, index, index + 4)
      time = now - max(client_time - time, 0)
      if rate == from_rate and period == from_period and at <= time then
        refill(time)
        set_rate(to_rate, to_period)
      end
    end
    local has_changed = at ~= stored_at or rate ~= stored_rate or period ~= stored_period
    refill(now)
    if has_changed then save() end
  end

  local function load(index, _, burst, its_period, its_rate, rate_changes)
    slot, capacity, own_period, own_rate = index, burst, its_period, its_rate
    local value = values[index]
    if value then
      if #value ~= SIZE then return false end
      local version
      version, generation, at, rate, period, debt, debt_part, level, level_part, refunded =
        unpack_from(LAYOUT, value)
      if version ~= VERSION then return false end
      if rate_changes then apply_changes(rate_changes) else refill(now) end
    else
      at, debt, debt_part = now, 0, 0
    end
    if debt + debt_part == 0 then period, rate = own_period, own_rate end
    return true
  end

  -- Makes the debt refill at the caller's rate. Returns true instead if that is slower, and
  -- `may_slow` is false.
  local function convert(may_slow)
    if rate == own_rate and period == own_period then return false end
    if not may_slow and divide(own_rate, period, 0, own_period) < rate then return true end
    local is_overdrawn = may_slow and debt >= capacity
    local until_empty = is_overdrawn and max(wait(0) - (at - now), 0)
    set_rate(own_rate, own_period)
    if is_overdrawn then
      -- A reservation can be admitted deep in debt. That part takes no longer than it would have.
      debt, debt_part = divide(until_empty, rate, 0, period)
      debt = debt + capacity
    end
    save()
  end

  local function spent()
    return debt_part > 0 and debt + 1 or debt
  end

  local function recovery()
    return wait(capacity)
  end

  local function add(cost, fresh)
    if debt + debt_part == 0 or debt + cost > FULL or level + cost > 2 * FULL then
      generation, level, level_part, refunded = fresh, 0, 0, 0
    end
    debt, level = debt + cost < FULL and debt + cost or FULL, level + cost
    save()
    return generation, period, debt, debt_part, level, level_part, refunded
  end

  if only_charges then return { load, spent, wait, recovery, add, convert = convert } end

  local function amount(whole, part)
    local carried = floor(part / period)
    return whole + carried, part - carried * period
  end

  local function lesser(whole, part, other, other_part)
    if whole < other or (whole == other and part < other_part) then return whole, part end
    return other, other_part
  end

  -- How much of a charge can come back: only what has not refilled. Refill reaches a charge once
  -- the debt ahead of it is paid, and other refunds may have shortened that debt.
  local function returnable(tokens, charged, is_turn, its_period, its_debt, its_debt_part,
                            its_level, its_level_part, refunded_before)
    its_debt_part = divide(its_debt_part, period, 0, its_period)
    its_level_part = divide(its_level_part, period, 0, its_period)
    local behind, behind_part = amount(level - its_level, level_part - its_level_part)
    -- Without `turns.lua`, whatever lies behind a turn may be another.
    if is_turn and behind > 0 then return 0, 0 end
    local refilled, refilled_part =
      amount(behind + its_debt - debt, behind_part + its_debt_part - debt_part)
    local reach, reach_part = its_debt - (refunded - refunded_before), its_debt_part
    if reach < charged then reach, reach_part = charged, 0 end

    local back, back_part = lesser(tokens, 0, amount(reach - refilled, reach_part - refilled_part))
    if back < 0 then return 0, 0 end
    return lesser(back, back_part, debt, debt_part)
  end

  -- Changes the debt by `by`, and counts `given` as refunded.
  local function shift(by, given)
    debt, level, refunded = debt + by, level + by, refunded + given
    -- A count that could no longer be exact ends the generation.
    if refunded > 2 * FULL then generation, refunded = random, 0 end
    save()
  end

  local function lower(back, back_part)
    debt, debt_part = amount(debt - back, debt_part - back_part)
    level, level_part = amount(level - back, level_part - back_part)
    -- Rounded up, as in the in-process engine, so that the two agree.
    shift(0, back + (back_part > 0 and 1 or 0))
  end

  local function refund(tokens, charged, is_turn, its_generation, ...)
    if debt + debt_part > 0 and generation == its_generation then
      lower(returnable(tokens, charged, is_turn, ...))
    end
  end

  local function credit(cost)
    if debt + debt_part > 0 then lower(lesser(cost, 0, debt, debt_part)) end
  end

  local function snapshot()
    return generation, period, debt, debt_part, level, level_part, refunded
  end

  return { load, spent, wait, recovery, add, refund, credit, snapshot, shift, convert = convert }
end
