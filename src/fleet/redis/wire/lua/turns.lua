-- A bucket's reserved turns. They cannot move, since their callers sleep alone, so what is given
-- back ahead of one leaves a gap for a later reservation to take.
--
-- Positions are the bucket's levels, in whole tokens. The gaps have a key of their own, which plain
-- checks never read. So a token bucket lends them to its debt, but for what a turn will still
-- need, and learns from its level how much checks have taken.

local turn_keeper = has_turns == 1 and function(bucket)
  local LAYOUT, SIZE, MOST_GAPS = '<Bddddd', 41, 16
  local _, _, _, recovery, add, refund, credit, snapshot, shift = unpack(bucket)
  local slot, is_paced, capacity, generation, level
  -- Refill has reached `refilled`. A token bucket's turn has come if it ends by `come`, and a
  -- leaky bucket's if it starts by then.
  local refilled, come
  -- Where the last turn ends, or nil if all have come; no less than the largest's cost.
  local last, largest, gaps

  local function move(by, refunded)
    level = level + by
    if by ~= 0 or refunded > 0 then shift(by, refunded) end
  end

  -- Gaps join where they touch, or where the turns between them have come.
  local function add_gap(from, to)
    from = max(from, refilled)
    if from >= to then return end
    local index = #gaps + 1
    while index > 1 and gaps[index - 1].to > to do index = index - 1 end
    table.insert(gaps, index, { from = from, to = to })
    for later = #gaps, 2, -1 do
      local gap, earlier = gaps[later], gaps[later - 1]
      if gap.from <= max(earlier.to, come) then
        gap.from = max(gap.from - (earlier.to - earlier.from), refilled)
        table.remove(gaps, later - 1)
      end
    end
  end

  local function total_gap()
    local total = 0
    for _, gap in ipairs(gaps) do total = total + gap.to - gap.from end
    return total
  end

  -- Hands the gaps to the debt for good, which has `lent` of them already.
  local function forget(lent)
    move(-max(total_gap() - lent, 0), 0)
    last, largest, gaps = nil, 0, {}
  end

  local function open(index, paced, burst)
    local debt, debt_part, _
    generation, _, debt, debt_part, level = snapshot()
    slot, is_paced, capacity, last, largest, gaps = index, paced, burst, nil, 0, {}
    local value = values[slot]
    if debt + debt_part == 0 or not value then return end
    if #value < SIZE or (#value - SIZE) % 16 > 0 then return end
    local version, its_generation, its_last, its_largest, seen, lent = unpack_from(LAYOUT, value)
    if version ~= VERSION or its_generation ~= generation then return end
    refilled = level - debt
    come = refilled - min(debt_part, 1) + (paced and 0 or capacity)
    local taken = min(max(level - seen, 0), lent)
    lent = lent - taken
    last, largest = min(its_last, level + lent), its_largest
    for position = SIZE + 1, #value, 16 do
      local from, to = unpack_from('<dd', value, position)
      from, to = max(from, refilled), min(to, last)
      local bite = min(taken, max(to - from, 0))
      taken = taken - bite
      add_gap(from + bite, to)
    end
    if last <= come then forget(lent) else move(lent, 0) end
  end

  local function close()
    if not last then
      if values[slot] then delete(slot) end
      return
    end
    while #gaps > MOST_GAPS do
      local smallest = 1
      for index, gap in ipairs(gaps) do
        if gap.to - gap.from < gaps[smallest].to - gaps[smallest].from then smallest = index end
      end
      table.remove(gaps, smallest)
    end
    local lent = is_paced and 0 or min(total_gap(), max(capacity - largest, 0))
    move(-lent, 0)
    local parts = { pack(LAYOUT, VERSION, generation, last, largest, level, lent) }
    for index, gap in ipairs(gaps) do parts[index + 1] = pack('<dd', gap.from, gap.to) end
    values[slot], recoveries[slot] = table.concat(parts), recovery()
  end

  -- How far before the debt's end a reservation of `cost` would start, and in which gap.
  local function lead(cost)
    for _, gap in ipairs(gaps) do
      if gap.to - gap.from >= cost then return level - gap.from, gap end
    end
    return 0
  end

  local function reserve(cost, fresh, has_turn)
    local ahead, gap = lead(cost)
    if gap then gap.from = gap.from + cost else add(cost, fresh) end
    local its_generation, period, debt, debt_part, its_level, level_part, refunded = snapshot()
    if its_generation ~= generation then last, gaps = nil, {} end
    generation, level = its_generation, its_level
    local behind = gap and ahead - cost or 0
    if has_turn then last, largest = max(last or 0, level - behind), max(largest, cost) end
    return generation, period, debt - behind, debt_part, level - behind, level_part, refunded
  end

  local function give_back(tokens, charged, _, ...)
    local its_generation, _, its_debt, _, its_level, _, refunded_before = ...
    if its_generation ~= generation then return end
    local has_come = last and its_level - (is_paced and charged or 0) <= come
    if not last or its_level > last or (has_come and its_level == last) then
      local is_followed = last and its_level < level
      if last and its_level == last then forget(0) end
      refund(tokens, charged, is_followed, ...)
      level = select(5, snapshot())
      return
    end
    local to = its_level
    if has_come then
      -- As in the bucket's own refund, other refunds may have shortened the debt ahead of it.
      to = to - min(select(7, snapshot()) - refunded_before, max(its_debt + 1 - charged, 0))
    elseif not is_paced then
      -- What is kept keeps its time, which goes by where it ends.
      to = to - charged + tokens
    end
    add_gap(to - tokens, to)
    move(0, tokens)
    local final = gaps[#gaps]
    if final and final.to == last and level == last then
      last, gaps[#gaps] = final.from, nil
      move(last - level, 0)
      if last <= come then forget(0) end
    end
  end

  -- A credit is a gift, as a reset is, so later calls may come as early as the turns.
  local function credit_all(cost)
    forget(0)
    credit(cost)
  end

  return { open = open, close = close, lead = lead, reserve = reserve, refund = give_back,
    credit = credit_all }
end
