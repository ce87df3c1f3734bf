-- The sliding counter: this fixed window's count, plus a fading share of the previous one's.

local counter_gauge = has_counters == 1 and function()
  local LAYOUT, SIZE = '<Bdddd', 33
  -- `left` is the weight of `previous`, out of one period.
  local slot, capacity, period, generation, opened, previous, current, left

  local function load(index, _, most, length)
    slot, capacity, period = index, most, length
    opened, previous, current = now - now % period, 0, 0
    local value = values[index]
    if value then
      if #value ~= SIZE then return false end
      local version, its_generation, stored, earlier, later = unpack_from(LAYOUT, value)
      if version ~= VERSION then return false end
      generation = its_generation
      -- A clock that has stepped back counts as the start of the stored window.
      if stored >= opened then
        opened, previous, current = stored, earlier, later
      elseif stored + period == opened then
        previous = later
      end
    end
    left = min(opened + period - now, period)
    return true
  end

  local function spent()
    return current + divide(previous, left, period - 1, period)
  end

  local function wait(cost)
    local others = capacity - cost
    if current > others then
      return opened + 2 * period - divide(others, period, 0, current) - now
    elseif previous == 0 then
      return 0
    end
    local early = divide(others - current, period, 0, previous)
    return early < left and opened + period - early - now or 0
  end

  local function recovery()
    return wait(capacity)
  end

  local function save()
    values[slot] = pack(LAYOUT, VERSION, generation, opened, previous, current)
    recoveries[slot] = wait(capacity)
  end

  local function add(cost, fresh)
    if previous + current == 0 then generation = fresh end
    current = min(current + cost, FULL)
    save()
    return generation, opened, 0, 0, 0, 0, 0
  end

  if only_charges then return { load, spent, wait, recovery, add } end

  local function refund(tokens, _, _, its_generation, its_window)
    if previous + current == 0 or generation ~= its_generation then return end
    if its_window == opened and current < FULL then
      current = max(current - tokens, 0)
    elseif its_window + period == opened and previous < FULL then
      previous = max(previous - tokens, 0)
    end
    save()
  end

  local function credit(cost)
    if previous + current == 0 then return end
    previous = max(previous - divide(max(cost - current, 0), period, 0, left), 0)
    current = max(current - cost, 0)
    save()
  end

  return { load, spent, wait, recovery, add, refund, credit }
end
