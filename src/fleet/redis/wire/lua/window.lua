-- The fixed window: counted from 1970, from a key's first call, or on a calendar. Each window is a
-- generation. A calendar's `period` is nominal, and its window counts as opened that long before it
-- ends.
--
-- A from-first window opens at its first call that has not been refunded whole. While its first call
-- has a receipt, a value beside it lists the times of the calls that it could move to.

local window_gauge = has_windows == 1 and function()
  local LAYOUT, SIZE = '<Bddd', 25
  -- Later calls count as if they had no receipt.
  local MOST_CALLS = 64
  local slot, capacity, period, generation, opened, count, is_calendar
  -- `calls` has the packed times of those with receipts, up to `kept`, the first that has none.
  local calls_slot, has_receipt, calls, kept

  local function load(index, kind, most, length, closes)
    slot, capacity, period, is_calendar, calls_slot = index, most, length, kind == CALENDAR, nil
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

  local function load_calls(index, wants_receipt)
    calls_slot, has_receipt, calls, kept = index, wants_receipt, '', 0
    local value = values[index]
    if count == 0 or not value or #value <= SIZE or (#value - SIZE) % 8 ~= 0 then return end
    local version, its_generation, its_count, its_kept = unpack_from(LAYOUT, value)
    -- Another count shows a call that was not listed, as from an earlier release.
    if version == VERSION and its_generation == generation and (its_kept > 0 or its_count == count) then
      calls, kept = value:sub(SIZE + 1), its_kept
    end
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

  local function save_calls()
    if calls ~= '' and count > 0 then
      values[calls_slot] = pack(LAYOUT, VERSION, generation, count, kept) .. calls
      recoveries[calls_slot] = recoveries[slot]
    elseif values[calls_slot] then
      delete(calls_slot)
    end
  end

  local function add(cost, fresh)
    local opens, at = count == 0, max(now - now % 1000, opened)
    if opens then generation = fresh end
    count = min(count + cost, FULL)
    save()
    if calls_slot and (opens or calls ~= '' and kept == 0) then
      if has_receipt and #calls < 8 * MOST_CALLS then calls = calls .. pack('<d', at) else kept = at end
      save_calls()
    end
    return generation, at, 0, 0, 0, 0, 0
  end

  if only_charges then return { load, spent, wait, recovery, add, load_calls = load_calls } end

  local function credit(cost)
    if count == 0 then return end
    count = max(count - cost, 0)
    save()
    if calls_slot then save_calls() end
  end

  local function unlist(at)
    for first = 1, #calls, 8 do
      if unpack_from('<d', calls, first) == at then
        calls = calls:sub(1, first - 1) .. calls:sub(first + 8)
        opened = max(opened, calls ~= '' and unpack_from('<d', calls) or kept)
        return
      end
    end
  end

  local function refund(tokens, charged, _, its_generation, at)
    if count >= FULL or generation ~= its_generation then return end
    if calls_slot and tokens == charged then unlist(at) end
    credit(tokens)
  end

  return { load, spent, wait, recovery, add, refund, credit, load_calls = load_calls }
end
