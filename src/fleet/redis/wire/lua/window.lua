-- The fixed window: counted from 1970, from a key's first call, or on a calendar. Each window is a
-- generation. A calendar's `period` is nominal, and its window counts as opened that long before it
-- ends.

local window_gauge = has_windows == 1 and function()
  local LAYOUT, SIZE = '<Bddd', 25
  local slot, capacity, period, generation, opened, count, is_calendar

  local function load(index, kind, most, length, closes)
    slot, capacity, period, is_calendar = index, most, length, kind == CALENDAR
    local value = values[index]
    if value then
      if #value ~= SIZE then return false end
      local version
      version, generation, opened, count = unpack_from(LAYOUT, value)
      if version ~= VERSION then return false end
    end
    if not value or now >= opened + period then
      opened, count = now - now % (kind == FROM_FIRST and 1000 or period), 0
      if is_calendar then opened = closes - period end
    end
    return true
  end

  local function spent()
    return count
  end

  local function wait(cost)
    return count + cost > capacity and opened + period - now or 0
  end

  local function recovery()
    return wait(capacity)
  end

  local function save()
    values[slot] = pack(LAYOUT, VERSION, generation, opened, count)
    -- A calendar's is kept for another period, in case the clock is set back.
    recoveries[slot] = is_calendar and opened + 2 * period - now or wait(capacity)
  end

  local function add(cost, fresh)
    if count == 0 then generation = fresh end
    count = min(count + cost, FULL)
    save()
    return generation, 0, 0, 0, 0, 0, 0
  end

  if only_charges then return { load, spent, wait, recovery, add } end

  local function credit(cost)
    if count == 0 then return end
    count = max(count - cost, 0)
    save()
  end

  local function refund(tokens, _, _, its_generation)
    if count < FULL and generation == its_generation then credit(tokens) end
  end

  return { load, spent, wait, recovery, add, refund, credit }
end
