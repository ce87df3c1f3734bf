-- Taking over usage from a source key, which holds the same shape under another name.
--
-- A tiered limiter stores a count either under its tier's name or without one, and each call has
-- the other name as its source. So instances may disagree on `keep_usage`, and still share a count.
-- Release 0.2 reads only the tier's name, so a source of that name is kept up to date while it
-- counts anything. Any other is deleted.

local make_takeover = has_sources == 1 and function()
  -- What the key has used, or nil if the stored value is not ours.
  local function open(slot)
    local is_ours = values[slot] or recoveries[slot] or kind == LOG or not holds_another_type(slot)
    return is_ours and load(slot, kind, capacity, period, rate) and spent() or nil
  end

  -- Makes `to` count what `from` does.
  local function align(to, from, number)
    local used = open(from)
    local lasts = recovery() + (kind == CALENDAR and period or 0)
    local held = open(to)
    if not used or not held then return end
    if kind ~= LOG then
      if values[to] ~= values[from] then values[to], recoveries[to] = values[from], lasts end
    elseif used < held then
      credit(held - used)
    elseif used > held then
      if held == 0 then gauges[LOG].copy(from) else add(used - held, random + number) end
    end
  end

  return function(slot, number, may_charge)
    local source = slot + source_offset
    local used = rate and (values[source] or kind == LOG) and open(source) or 0
    local held = used > 0 and open(slot)
    if not held then return run(slot, number, may_charge) end
    if action == MOVE and held > 0 then
      add(used, random + number)
    elseif used > held then
      align(slot, source, number)
    end
    local reply, outcome = run(slot, number, may_charge)
    if keeps_source == 1 then align(source, slot, number) else delete(source) end
    return reply, outcome
  end
end
local run_with_source = make_takeover and make_takeover()
